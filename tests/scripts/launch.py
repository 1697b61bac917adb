"""Runs scenarios in processes of their own, and brings back their results as JSON."""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest


def launch(module, root, folder, environments):
    """Runs `module` once for each set of variables, at the same time. Each process leads a new process group."""
    shared = {"DALI_TORCH_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    outputs = [folder / f"{number}.json" for number in range(len(environments))]
    with ExitStack() as stack:
        processes = []
        for environment, output in zip(environments, outputs, strict=True):
            process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-m", module, root, output],
                env=os.environ | shared | environment,
                cwd=Path(__file__).parents[2],
                start_new_session=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(end_group, process)
        assert [process.wait(400) for process in processes] == [0] * len(processes)
    return [json.loads(output.read_text()) for output in outputs]


def end_group(process):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def run_scenarios(scenarios, before_each=lambda: None):
    """The `main` of a launched module. A scenario takes the data's folder."""
    root, output = map(Path, sys.argv[1:])
    results = {}
    for scenario in scenarios:
        before_each()
        try:
            results[scenario.__name__] = {"gave": scenario(root)}
        except Exception:
            results[scenario.__name__] = {"raised": traceback.format_exc()}
    output.write_text(json.dumps(results))


def result_of(results, name):
    if "raised" in results[name]:
        pytest.fail(results[name]["raised"], pytrace=False)
    return results[name]["gave"]
