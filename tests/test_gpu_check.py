"""`make gpu-check`, with the CPU as its device."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu, gpu_trial
from benchmarks.environments import ROOT, UnavailableError


def test_every_contender_runs_without_public_data():
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--smoke", "--no-suite"]
    environment = os.environ | {"DALI_TORCH_TEST_DATA": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()[2:] if "|" in line]
    measured = [(row[0], row[1], bool(row[4])) for row in rows if row[2] and row[1] != "dali"]
    entries = gpu.entries(gpu.jobs_in(ROOT, smoke=True))
    assert measured == [(job.name, name, job.name == "imagenet") for job, name in entries if name != "dali"]


@pytest.mark.parametrize(("fault", "message"), [(lambda: os._exit(9), "exit code 9"), (lambda: 1 / 0, "ZeroDivision")])
def test_a_failing_contender_ends_only_its_own_trial(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(gpu_trial, "measure", lambda *_: fault())
    with pytest.raises(UnavailableError, match=message):
        gpu_trial.trial("torch", gpu.jobs_in(tmp_path, smoke=True)[0], "cpu", 0, 60)
