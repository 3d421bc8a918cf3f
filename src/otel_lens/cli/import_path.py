"""Moves PYTHONPATH to the end of `sys.path`, so that a watched application's modules cannot hide ours."""

import os
import sys

import otel_lens

_variable = os.environ.get("PYTHONPATH", "")
_theirs = {os.path.abspath(entry) for entry in _variable.split(os.pathsep) if _variable}
# If otel-lens was itself found there, so may be the versions of the libraries that it needs.
if os.path.dirname(otel_lens.__path__[0]) not in _theirs:
    sys.path.sort(key=_theirs.__contains__)
