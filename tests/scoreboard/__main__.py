"""Scores the agent's verdicts on real faults and healthy programs. See docs/scoreboard.md."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from lab import guests, lens
from scoreboard import catalogue, scoring, tables, trials
from scoreboard.lane import GUEST


def main():
    parser = argparse.ArgumentParser("python tests/scoreboard", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="KIND|NAME", help="only these; `healthy` is all of those")
    parser.add_argument("--guest", action="store_true", help="run the cases that need a guest instead")
    parser.add_argument("--variant", action="append", choices=trials.VARIANTS, help="only this of each fault")
    options, cases = parser.parse_args(), catalogue.load()
    if os.geteuid():
        parser.error("the probes need root")
    cases = [case for case in cases if case.guest == options.guest]
    known = {name for case in cases for name in (case.name, case.kind or "healthy")}
    if unknown := set(options.names) - known:
        parser.error(
            f"there is no {', '.join(unknown)} here; try --guest, or one of {' '.join(sorted(known))}"
        )
    if options.guest and not GUEST:
        command = [sys.executable, Path(__file__).parent, *sys.argv[1:]]
        return guests.run(
            "6.12", command, timeout=None, append="transparent_hugepage=never", live=True
        ).returncode
    lens.forget_users_settings()
    lens.fail_fast()

    def tell(case, result):
        pairs.append((case, result))
        sys.stderr.write(tables.line(case, result) + "\n")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pairs, began, wanted = [], time.monotonic(), set(options.names) or known
    cases = [case for case in cases if wanted & {case.name, case.kind or "healthy"}]
    trials.run(cases, options.variant or trials.VARIANTS, tell)
    print(f"{tables.render(pairs)} It took {time.monotonic() - began:.0f} s.")
    return not scoring.passes(pairs)


sys.exit(main())
