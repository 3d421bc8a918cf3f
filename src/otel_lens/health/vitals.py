"""Measures the agent itself: each probe's state, cost and drops, and the agent's CPU time and memory."""

import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from otel_lens.loader.libbpf import checked, library
from otel_lens.loader.objects import CORE
from otel_lens.model import Attributes, LensError, Reading, Workload
from otel_lens.model.guard import Part
from otel_lens.model.records import Point, Record
from otel_lens.semconv import Metric, agent
from otel_lens.semconv.common import CPU_MODE, DROP_REASON, DROPPED, PROBE
from otel_lens.sensor.sensor import Sensor

_TICKS_BETWEEN_SNAPSHOTS = 10
_BPF_STATS_RUN_TIME = 0


class _ProbeState(NamedTuple):
    probe: str
    state: str
    reason: str = ""
    remedy: str = ""


class _Snapshot(NamedTuple):
    """The probes' states and the agent's running totals at one moment."""

    states: frozenset[_ProbeState]
    #: By probe: nanoseconds and runs.
    costs: dict[str, tuple[int, int]]
    #: Seconds, by mode.
    cpu: dict[str, float]
    resident_bytes: int


class Vitals:
    """Gathers the agent's own metrics, and the body of the health report.

    The main loop calls `tick` and `count_drops`. Another thread may read `ticked` and call `describe`.
    """

    def __init__(self, sensor: Sensor, myself: Workload, *, heartbeat: bool) -> None:
        self._sensor, self._myself, self._heartbeat = sensor, myself, heartbeat
        if sensor.shared.settings["health.probe_cost"]:
            sensor.shared.held.callback(os.close, _enable_statistics())
        #: When the loop last ticked, on the monotonic clock.
        self.ticked = time.monotonic()
        self._ticks = 0
        self._drops: dict[tuple[str, str], int] = {}
        self._latest = self._snapshot()
        self._reported = _Snapshot(frozenset(), {}, {}, 0)

    def tick(self, last: bool) -> list[Reading]:
        """Returns this tick's readings: the heartbeat, and on every tenth tick and the last, all the rest."""
        readings = [self._reading(agent.HEARTBEAT, 1, {})] if self._heartbeat else []
        if last or self._ticks % _TICKS_BETWEEN_SNAPSHOTS == 0:
            self._latest = self._snapshot()
            readings += self._changes(self._reported, self._latest)
            self._reported = self._latest
        self._ticks += 1
        self.ticked = time.monotonic()
        return readings

    def count_drops(self, record: Record) -> None:
        """Adds an exported point to the totals of drops, if it counts drops.

        They are taken from the exporter's points because only the exporter knows what it lost itself.
        """
        if isinstance(record, Point) and record.metric is DROPPED and isinstance(record.value, int):
            key = str(record.attributes.get(PROBE, "agent")), str(record.attributes.get(DROP_REASON, "other"))
            self._drops[key] = self._drops.get(key, 0) + record.value

    def describe(self) -> dict[str, Any]:
        """Returns the latest snapshot and the totals of drops, ready to be written as JSON."""
        snapshot = self._latest
        probes: dict[str, dict[str, Any]] = {
            one.probe: {"state": one.state, "reason": one.reason or None, "remedy": one.remedy or None}
            for one in snapshot.states
            if one.probe != "agent"
        }
        drops: dict[str, dict[str, int]] = {}
        for (probe, reason), count in self._drops.copy().items():
            drops.setdefault(probe, {})[reason] = count
        costs = {name: {"seconds": ns / 1e9, "runs": runs} for name, (ns, runs) in snapshot.costs.items()}
        for name, entry in probes.items():
            entry.update(cost=costs.get(name), drops=drops.pop(name, {}))
        guard = self._sensor.guard
        failures = {
            str(part): {"count": failed.times, "error": failed.error, "off": part in guard.off}
            for part, failed in guard.failures.copy().items()
        }
        return {
            "probes": dict(sorted(probes.items())),
            "agent": {
                "cpu_seconds": round(sum(snapshot.cpu.values()), 3),
                "resident_bytes": snapshot.resident_bytes,
                "cost": costs.get("agent"),
                "discovery_stalls": self._sensor.shared.discovery.stalled(),
                "drops": drops.get("agent", {}),
            },
            "export": {"drops": drops.get("export", {})},
            "failures": failures,
        }

    def _snapshot(self) -> _Snapshot:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        run_times = self._sensor.shared.kernel.run_times()
        return _Snapshot(
            frozenset(self._states()),
            {"agent" if name == CORE else name: cost for name, cost in run_times.items() if any(cost)},
            {"user": usage.ru_utime, "system": usage.ru_stime},
            int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize(),
        )

    def _states(self) -> Iterator[_ProbeState]:
        for name, error in self._sensor.failures.items():
            yield _ProbeState(name, "off", error.cause, error.remedy)
        guard = self._sensor.guard
        spots = {
            probe.name: list(guard.run(Part.of_probe(probe.name), probe.known_blind_spots) or ())
            for probe in self._sensor.probes
        }
        for part, error in guard.off.copy().items():
            if part.probe not in self._sensor.failures:
                spots.setdefault(part.probe, []).append(error)
        for name, own in spots.items():
            reasons, remedies = (spot.cause for spot in own), dict.fromkeys(spot.remedy for spot in own)
            yield _ProbeState(name, "limited" if own else "on", ". ".join(reasons), ". ".join(remedies))

    def _changes(self, before: _Snapshot, now: _Snapshot) -> Iterator[Reading]:
        """Yields the readings between two snapshots. A state that a probe has left gets one reading of 0."""
        for one in (*(before.states - now.states), *now.states):
            by = {
                PROBE: one.probe,
                agent.STATE: one.state,
                **({agent.REASON: one.reason} if one.reason else {}),
            }
            yield self._reading(agent.PROBE_STATUS, int(one in now.states), by)
        for name, (ns, runs) in now.costs.items():
            ns_before, runs_before = before.costs.get(name, (0, 0))
            if runs > runs_before:
                yield self._reading(agent.PROBE_TIME, (ns - ns_before) / 1e9, {PROBE: name})
                yield self._reading(agent.PROBE_RUNS, runs - runs_before, {PROBE: name})
        for mode, seconds in now.cpu.items():
            yield self._reading(agent.CPU_TIME, seconds - before.cpu.get(mode, 0), {CPU_MODE: mode})
        yield self._reading(agent.MEMORY, now.resident_bytes, {})

    def _reading(self, metric: Metric, value: int | float, attributes: Attributes) -> Reading:
        return Reading(metric, self._myself, attributes, value)


def _enable_statistics() -> int:
    """Returns a descriptor that makes the kernel time every BPF program on the host while it is open."""
    try:
        return checked(library().bpf_enable_stats(_BPF_STATS_RUN_TIME))
    except OSError as error:
        raise LensError(
            f"The kernel refused to time the probes for `health.probe_cost` ({error.strerror})",
            "Give the agent CAP_SYS_ADMIN, or leave that setting off and set kernel.bpf_stats_enabled=1",
        ) from None
