"""One module a signal. Each has a `Probe` subclass named `PROBE`, and is found by being here."""

import importlib
import pkgutil

from otel_lens.probes.shared.probe import Probe

PROBES: dict[str, type[Probe]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").PROBE
    for module in pkgutil.iter_modules(__path__)
    if module.name != "shared"
}
