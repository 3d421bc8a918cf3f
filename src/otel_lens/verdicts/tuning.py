"""Runs a rule with the limits that the user set, which may differ by workload, device and peer."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from otel_lens.model import Owner, Tally, Workload
from otel_lens.model.override import Pattern
from otel_lens.model.settings import Settings
from otel_lens.semconv import dns, resource
from otel_lens.semconv.tcp import PEER_ADDRESS
from otel_lens.signals.tcp import peers
from otel_lens.verdicts.incidents import Found
from otel_lens.verdicts.measures import heaviest
from otel_lens.verdicts.rule import Finding, Limits, Rule
from otel_lens.verdicts.window import Window

_WORKLOAD_NAMES = (
    resource.CONTAINER_ID,
    resource.POD_UID,
    resource.SLURM_JOB_ID,
    resource.SYSTEMD_UNIT,
    resource.VM_NAME,
    resource.CGROUP,
)
#: The evidence that names a finding's device.
_DEVICES = ("device", "mount", "gpu")
_MOST_REMEMBERED = 4096

_Names = tuple[str, ...]


class _Choice(NamedTuple):
    where: Mapping[str, Pattern]
    #: None silences the rule.
    limits: Limits | None


class Tuning:
    """The last override that matches and names the rule decides; else the general settings do."""

    def __init__(self, rule: Rule, settings: Settings) -> None:
        def limits(given: Settings) -> Limits | None:
            merged = ChainMap(dict(given), dict(settings))
            return rule.limits(merged) if merged[f"verdicts.{rule.kind}.enabled"] else None

        self._rule = rule
        self._choices = [
            _Choice(override.where, limits(override.settings))
            for override in reversed(settings.get("overrides", ()))
            if any(key.startswith(f"verdicts.{rule.kind}.") for key in override.settings)
        ]
        self._choices.append(_Choice({}, limits({})))
        self._distinct = list(dict.fromkeys(choice.limits for choice in self._choices))
        self._limits_for = lru_cache(maxsize=_MOST_REMEMBERED)(self._choose)

    def find(self, window: Window, owner_of: Callable[[Finding], Owner]) -> Iterator[Found]:
        alone = len(self._distinct) == 1
        for limits, view in [(self._distinct[0], window)] if alone else self._views(window):
            for finding in self._rule.find(view, limits) if limits else ():
                owner = owner_of(finding)
                if alone or self._deciding(finding, owner.workload) == limits:
                    yield Found(finding, owner)

    def _deciding(self, finding: Finding, workload: Workload) -> Limits | None:
        """A fault that many workloads share is the agent's own, but goes by the limits of most of them."""
        places = _places(finding)
        if finding.tallies and not finding.owner:
            most = heaviest(finding.tallies, lambda tally: self._limits_for(tally.owner.workload, *places))
            workload = most[0].owner.workload
        return self._limits_for(workload, *places)

    def _views(self, window: Window) -> Iterator[tuple[Limits | None, Window]]:
        """A finding sums many peers, so each must be counted under its own limits alone. The rest stays
        whole: a workload whose verdicts are silenced can still be another's culprit."""
        reads = self._rule.reads
        tallies = [tally for source in reads if isinstance(source, str) for tally in window.tallies(source)]
        chosen = {id(t): self._limits_for(t.owner.workload, (), peer) for t in tallies if (peer := _peer(t))}

        def view(limits: Limits | None) -> Window:
            return window.only(reads, lambda tally: chosen.get(id(tally), limits) == limits)

        for limits in filter(None, self._distinct):
            yield limits, view(limits) if chosen else window

    def _choose(self, workload: Workload, device: _Names, peer: _Names) -> Limits | None:
        own = (
            workload.name,
            *(workload.resource[key] for key in _WORKLOAD_NAMES if key in workload.resource),
        )
        names: dict[str, Iterable[str]] = {"workload": own, "device": device, "peer": peer}
        return next(
            choice.limits
            for choice in self._choices
            if all(pattern.matches(names[key]) for key, pattern in choice.where.items())
        )


def _peer(tally: Tally) -> _Names:
    if PEER_ADDRESS in tally.attributes:
        return peers.address(tally), peers.by_peer(tally)
    return (str(tally.attributes[dns.NAME]),) if dns.NAME in tally.attributes else ()


def _places(finding: Finding) -> tuple[_Names, _Names]:
    """Its devices and its peers. One that rests on no events has only its culprits to tell by."""
    devices = tuple(str(finding.evidence[key]) for key in _DEVICES if key in finding.evidence)
    if finding.tallies:
        return devices, next(filter(None, map(_peer, finding.tallies)), ())
    hosts = (culprit.rpartition(":")[0].strip("[]") for culprit in finding.culprit)
    return devices or finding.culprit, (*finding.culprit, *hosts)
