"""The loop: once a second, probes → verdicts → export."""

import contextlib
import gc
import logging
import os
import resource
import select
import time
from collections.abc import Callable
from queue import SimpleQueue

from otel_lens import config
from otel_lens.export import Exporter
from otel_lens.health.vitals import Vitals
from otel_lens.jobs import Accounts
from otel_lens.model import Owner
from otel_lens.model.records import Record
from otel_lens.model.settings import Settings
from otel_lens.run_trace import RunTrace
from otel_lens.sensor.scope import Targets
from otel_lens.sensor.sensor import Sensor
from otel_lens.verdicts.judge import Judge
from otel_lens.workload import procfs
from otel_lens.workload.identity import identify

log = logging.getLogger(__name__)

_TICK_S = 1.0
_FLUSH_S = 4.0
#: More objects than a busy tick makes and frees, so that only growth starts a search for cycles.
_GC_THRESHOLDS = 20_000, 2, 2


class Agent:
    """Watches `targets` from when it is made. With none, it watches the command that `run` launches."""

    def __init__(
        self,
        settings: Settings,
        targets: Targets,
        *,
        network: bool,
        metric_interval_s: float | None = None,
        listener: Callable[[Record], None] | None = None,
    ) -> None:
        launching = targets == Targets()
        myself = Owner(identify(procfs.cgroups_of("self"), "otel-lens", "otel-lens"))
        self._settings = settings = dict(settings)
        self._reloaded: SimpleQueue[Settings] = SimpleQueue()
        self._listener = listener
        self._judge = Judge(settings, myself, whole_life=launching)
        self._stopped = os.eventfd(0)
        self.trace: RunTrace | None = None
        self.sensor = Sensor(settings, targets)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.sensor.close)
            if self.sensor.failures and all(probe.always for probe in self.sensor.probes):
                raise next(iter(self.sensor.failures.values()))
            self.vitals = Vitals(self.sensor, myself.workload, heartbeat=not launching)
            jobs = self.sensor.shared.owners.jobs
            self._accounts = None if launching else Accounts(settings, jobs)
            self._exporter = Exporter(
                myself.workload,
                output=settings["output"],
                network=network,
                metric_interval_s=metric_interval_s or (1 if launching else 10),
                listener=self._notify,
                verdict_spans=settings["spans.level"] != "off",
                rotate_size=settings["recording.rotate_size"],
                keep=settings["recording.keep"],
                extra_resource=jobs.user_of,
            )
            on_error.pop_all()
        for name, error in self.sensor.failures.items():
            log.warning("The %s probe is off. %s", name, error)

    def stop(self) -> None:
        """Makes `watch` return. Any thread may call it."""
        os.eventfd_write(self._stopped, 1)

    def reload(self, settings: Settings) -> None:
        """Takes up these settings at the next tick. Any thread may call it."""
        self._reloaded.put(settings)

    def watch(self) -> None:
        # Uprobes take many descriptors. Only now, so that a launched command does not inherit the limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        gc.freeze()  # modules and classes last for ever, and are most of what a search would visit
        gc.set_threshold(*_GC_THRESHOLDS)
        with select.epoll() as waiting:
            waiting.register(self._stopped, select.EPOLLIN)
            waiting.register(self.sensor, select.EPOLLIN | select.EPOLLET)
            due = time.monotonic() + _TICK_S
            while True:
                ready = waiting.poll(max(due - time.monotonic(), 0))
                if any(fd == self._stopped for fd, _ in ready):
                    return
                if ready:
                    self.sensor.serve()
                if (now := time.monotonic()) >= due:
                    self._tick()
                    while not self._reloaded.empty():
                        self._tune(self._reloaded.get())
                    due += _TICK_S * (1 + (now - due) // _TICK_S)

    def finish(self, status: int = 0) -> None:
        """Sends the last of everything, and detaches. `status` is the launched command's."""
        try:
            self._tick(status)
        finally:
            self.close()

    def close(self) -> None:
        self._exporter.close(_FLUSH_S)
        if self._accounts:
            self._accounts.close()
        self.sensor.close()  # last: before Linux 6.6, each uprobe takes a tenth of a second to detach

    def _tune(self, settings: Settings) -> None:
        changed = [key for key, value in settings.items() if value != self._settings[key]]
        live = {key: settings[key] for key in changed if not config.needs_restart(key)}
        self._settings.update(live)
        self._judge.tune(self._settings)
        self.sensor.tune()
        if not_applied := [key for key in changed if key not in live]:
            log.warning("These keep their old values until a restart: %s", ", ".join(not_applied))
        log.info("reloaded: %s", ", ".join(live) or "nothing changed")

    def _notify(self, record: Record) -> None:
        self.vitals.count_drops(record)
        if self._listener:
            self._listener(record)

    def _tick(self, last_status: int | None = None) -> None:
        batch = self.sensor.read(last=last_status is not None, adopt=self.trace.adopt if self.trace else None)
        verdicts = self._judge.observe(batch)
        if last_status is not None:
            verdicts += self._judge.finish()
        batch.readings += self._judge.readings() + self.vitals.tick(last=last_status is not None)
        if self.trace and self._settings["spans.level"] != "off":
            self.trace.adopt_verdicts(verdicts)
            if last_status is not None:
                self.trace.end(batch, last_status)
        ended = self._accounts and self._accounts.observe(batch, verdicts, last=last_status is not None)
        self._exporter.export(batch, verdicts)
        if self._accounts and ended:
            self._exporter.retire(self._accounts.is_over)
