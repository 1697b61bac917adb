import json
import os
import subprocess
import sys
from pathlib import Path

from tests.fuzz import pictures, records

COUNT = 2000
SCRIPT = f"""
import json, numba, numpy, pytest
from tests.fuzz import pictures, records

with pytest.raises(IndexError):
    numba.njit(lambda values: values[1])(numpy.zeros(1))
print(json.dumps({{fuzzer.__name__: fuzzer({COUNT}, 0) for fuzzer in records.FUZZERS + pictures.FUZZERS}}))
"""


def test_fuzzers_find_nothing_with_bounds_checks_on():
    # Unoptimised code has the same checks, and compiles sooner.
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    accepted = json.loads(done.stdout)
    assert len(accepted) == len(records.FUZZERS + pictures.FUZZERS)
    assert min(accepted.values()) > 0, accepted
