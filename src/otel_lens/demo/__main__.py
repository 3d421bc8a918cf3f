"""Runs every faulty workload as a service of its own. `NAME` runs one, and `NAME healthy` its twin."""

import os
import subprocess
import sys

from otel_lens.demo import disk, gpu, network

WORKLOADS = {
    "checkout": (network.refused, "connects to a port where nothing listens"),
    "gateway": (network.lost_syn, "connects to a server whose queue is full"),
    "uploader": (network.lossy_link, "sends over a link that loses packets"),
    "database": (disk.stalling, "writes to a disk that stalls"),
    "archiver": (disk.failing, "writes to a disk that fails"),
    "trainer": (gpu.copying, "copies every batch to a GPU from pageable memory"),
}


def main(name: str | None = None, twin: str | None = None) -> None:
    if name:
        try:
            WORKLOADS[name][0](twin != "healthy")
        except OSError as error:
            sys.exit(f"  {name} is left out: it cannot be set up here ({error})")
        return
    for name, (_, what) in WORKLOADS.items():
        print(f"{name} {what}...", file=sys.stderr)
        subprocess.run(
            [sys.executable, "-m", __package__, name], env={**os.environ, "OTEL_SERVICE_NAME": name}
        )
    print(file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
