"""Turns the publisher on, then runs the `sitecustomize` that this one hides.

Any Python may run this file, 2.7 included.
"""

import os
import sys

if sys.version_info >= (3, 9):  # noqa: UP036
    try:  # noqa: SIM105
        __import__("_otel_lens_publisher").install()
    except Exception:
        pass

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to.
# If there is no other, `site` gets the ImportError that it would have got without us.
__import__("sitecustomize")
