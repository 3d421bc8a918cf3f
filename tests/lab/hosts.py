"""What the agent makes of a host."""

import json

from lab import lens


def findings(prefix, *options, env=None):
    """Those of `otel-lens check`, by name."""
    result = lens.call("check", "--json", *options, prefix=prefix, env=env)
    assert result.stdout, result.stderr
    return {one["name"]: one for one in json.loads(result.stdout)["checks"]}


def refusals_seen(folder, prefix):
    """How many of 3 refused connects `otel-lens run` counts."""
    script = "for n in 1 2 3; do busybox nc 127.0.0.1 1; done; true"
    result = lens.call(
        "run", "--probes=tcp", "--output", folder / "refusals", "sh", "-c", script, prefix=prefix
    )
    assert result.returncode == 0, result.stderr
    return lens.Recording(folder / "refusals").total("lens.tcp.connect.duration")
