"""What 10,000 short processes cost the agent, and what they leave behind in its series and its memory.

Run it as root: python benchmarks/process.py [PROBES]. The default is `process,vm,memory`. The agent keeps
what it knew of a process for 2 minutes and an idle series for 10; here those, and the time between
its sweeps, are cut to 2 s.
"""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from otel_lens import config
from otel_lens.agent import Agent
from otel_lens.export import metrics
from otel_lens.sensor import owners
from otel_lens.sensor.scope import Targets

PROCESSES = 10_000
KEPT_S = 2
#: For each line of input, runs so many processes, in 100 workloads.
SPAWNER = """while read n; do
    while [ $((n -= 1)) -ge 0 ]; do OTEL_SERVICE_NAME=w$((n % 100)) /bin/true; done
    echo
done"""


def main(probes):
    owners._LINGER_S, owners._SWEEP_S, metrics.IDLE_NS = KEPT_S, KEPT_S, KEPT_S * 10**9
    os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "1000"
    with subprocess.Popen(
        ["sh", "-c", SPAWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as shell:
        settings = config.load(None, {}, {"probes": probes}, {})
        agent = Agent(settings, Targets(pids=(shell.pid,)), network=False)
        thread = threading.Thread(target=agent.watch)
        thread.start()
        shared = agent.sensor.shared

        def report(moment):
            names = {"processes", "leaving", "ended", "totals"} & shared.kernel.maps.keys()
            entries = sum(len(list(shared.kernel.maps[name].items())) for name in names)
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            print(
                f"{moment:22} {entries:6} map entries {len(shared.owners._processes):6} owners "
                f"{agent._exporter._metrics._series_count:5} series {resident / 1e6:6.1f} MB"
            )

        report("Before")
        for turn in ("first", "second"):
            began, used = time.monotonic(), time.process_time()
            shell.stdin.write(b"%d\n" % PROCESSES)
            shell.stdout.readline()
            rate = PROCESSES / (time.monotonic() - began)
            report(f"At the {turn} {PROCESSES:,}")
            time.sleep(4 * KEPT_S + 1)
            report("Afterwards")
            each_us = (time.process_time() - used) / PROCESSES * 1e6
            print(f"  {rate:,.0f} processes a second, {each_us:.0f} µs of the agent each")
        agent.stop()
        thread.join()
        agent.finish()


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "process,vm,memory")
