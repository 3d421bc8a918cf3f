"""Coverage-guided fuzzing of one target. It needs `atheris`, and for `kernel_records` root.

    python tests/fuzz/guided.py TARGET FOLDER [libFuzzer's options, such as -max_total_time=60]

FOLDER keeps the corpus between runs, and an input for each distinct fault, whose traceback is printed.
"""

import logging
import sys
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["otel_lens", "fuzz"]):
    from fuzz.targets import TARGETS
    from lab import lens

name, folder, *options = sys.argv[1:]
corpus = Path(folder, name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(TARGETS[name].seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
logging.disable()
lens.fail_fast()
faults = set()


def attempt(data):
    """Goes on after a fault, which would otherwise hide all others."""
    try:
        target(data)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if (fault := f"{name}-{Path(place.filename).stem}-{place.lineno}") not in faults:
            faults.add(fault)
            Path(folder, fault).write_bytes(data)
            print(f"FAULT {fault}\n{traceback.format_exc()}", flush=True)


with TARGETS[name].opened() as target:
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=20", *options], attempt)
    atheris.Fuzz()
