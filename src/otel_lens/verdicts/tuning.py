"""Runs a rule with the limits that the user set, which may differ by workload, device and peer."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from otel_lens.model import Owner, Tally, Workload
from otel_lens.model.override import Pattern
from otel_lens.model.settings import Settings
from otel_lens.semconv import dns, resource
from otel_lens.semconv.tcp import PEER_ADDRESS
from otel_lens.verdicts import peers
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

    def find(self, window: Window, owner_of: Callable[[Finding], Owner]) -> Iterator[Found]:
        for choice in self._choices:
            if choice.limits is None:
                continue
            alone = len(self._choices) == 1
            for finding in self._rule.find(window if alone else self._view(window, choice), choice.limits):
                owner = owner_of(finding)
                if alone or self._deciding(finding, owner.workload) is choice:
                    yield Found(finding, owner)

    def _deciding(self, finding: Finding, workload: Workload) -> _Choice:
        """A fault that many workloads share is the agent's own, but goes by the limits of most of them."""
        places = _places(finding)
        if finding.tallies and not finding.owner:
            most = heaviest(finding.tallies, lambda tally: id(self._choose(tally.owner.workload, *places)))
            workload = most[0].owner.workload
        return self._choose(workload, *places)

    def _view(self, window: Window, choice: _Choice) -> Window:
        """A finding sums many peers, so each must be counted under its own limits alone. The rest stays
        whole: a workload whose verdicts are silenced can still be another's culprit."""

        def belongs(tally: Tally) -> bool:
            return not (peer := _peer(tally)) or self._choose(tally.owner.workload, (), peer) is choice

        return window.only(self._rule.reads, belongs)

    def _choose(self, workload: Workload, device: Sequence[str], peer: Sequence[str]) -> _Choice:
        own = (
            workload.name,
            *(workload.resource[key] for key in _WORKLOAD_NAMES if key in workload.resource),
        )
        names: dict[str, Iterable[str]] = {"workload": own, "device": device, "peer": peer}
        return next(
            choice
            for choice in self._choices
            if all(pattern.matches(names[key]) for key, pattern in choice.where.items())
        )


def _peer(tally: Tally) -> tuple[str, ...]:
    if PEER_ADDRESS in tally.attributes:
        return peers.address(tally), peers.by_peer(tally)
    return (str(tally.attributes[dns.NAME]),) if dns.NAME in tally.attributes else ()


def _places(finding: Finding) -> tuple[Sequence[str], Sequence[str]]:
    """Its devices and its peers. One that rests on no events has only its culprits to tell by."""
    devices = [str(finding.evidence[key]) for key in _DEVICES if key in finding.evidence]
    if finding.tallies:
        return devices, next(filter(None, map(_peer, finding.tallies)), ())
    hosts = (culprit.rpartition(":")[0].strip("[]") for culprit in finding.culprit)
    return devices or finding.culprit, (*finding.culprit, *hosts)
