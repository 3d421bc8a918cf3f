"""From observations to verdicts. Nothing here does I/O or reads a clock.

Each signal's rules are one module of this folder, which is found by itself.
"""

import importlib
import pkgutil

from otel_lens.verdicts.judge import Judge
from otel_lens.verdicts.rule import RULES
from otel_lens.verdicts.wording import reworded, word

__all__ = ["SETTINGS", "Judge", "reworded", "word"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

SETTINGS = tuple(setting for rule in RULES.values() for setting in rule.settings())
