"""Every signal's rules, and their settings."""

from otel_lens import signals
from otel_lens.verdicts.rule import DECLARED

signals.modules("*rules.py")

RULES = DECLARED
SETTINGS = tuple(setting for rule in RULES.values() for setting in rule.settings())
