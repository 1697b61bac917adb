"""The process that compiles in the background: one for a machine, never left behind, and never needed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import dali_torch as dt
from dali_torch.native.background import compile_now
from tests import sources
from tests.native.jobs import digest
from tests.test_examples import TORCHRUN

PACKAGE = Path(dt.__file__).parent
HEADERS = """
import time, numpy as np, simplejpeg
from dali_torch.formats.jpeg.header import SCAN, read_header
data = np.frombuffer(bytearray(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8))), np.uint8)
print("kernel" if read_header(data)[SCAN] else "stand-in", flush=True)
if input() == "wait":
    while not read_header(data)[SCAN]:
        time.sleep(0.01)
"""
RANK = """
import json, os, sys, time
from numba.core import event
import dali_torch as dt
from dali_torch.native.background import compiling
from dali_torch.native.numba_internals import Kernel
from tests.native.jobs import digest
from tests.sources import open_pictures

def note(**facts):
    with open("notes", "a") as file:
        print(json.dumps(facts), file=file)

class Compilations(event.Listener):
    def on_start(self, started):
        if isinstance(kernel := started.data["dispatcher"], Kernel):
            note(compiled=kernel.__name__)

    def on_end(self, ended):
        pass

event.register("numba:compile", Compilations())
loader = dt.DataLoader(open_pictures(sys.argv[1:]), 4, shuffle=True, seed=1, num_workers=2)
for _ in range(2):
    loader.set_epoch(0)
    note(rank=int(os.environ["RANK"]), digest=digest(loader))
    while compiling():
        time.sleep(0.05)
"""


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CACHE")}
    return kept | {"DALI_TORCH_BACKGROUND_COMPILE": "1"} | variables


@contextmanager
def cold_job(cache, **variables):
    """A job that has just called a kernel that has a stand-in, what answered, and the job's children."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": PACKAGE.parent}
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", HEADERS]
    with subprocess.Popen(command, env=environment(NUMBA_CACHE_DIR=str(cache), **variables), **options) as job:
        try:
            yield job, job.stdout.readline().strip(), psutil.Process(job.pid).children()
        finally:
            job.kill()


def ends(process):
    try:
        for _ in range(300):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            psutil.wait_procs([process], 0.1)
    except psutil.NoSuchProcess:
        return True
    return False


@pytest.mark.parametrize("killed", [False, True])
def test_the_compiler_ends_with_the_job(tmp_path, killed):
    with cold_job(tmp_path) as (job, answer, (compiler,)):
        assert answer == "stand-in" and os.getsid(compiler.pid) != os.getsid(job.pid)
        if killed:
            job.kill()
            assert ends(compiler)
        else:
            compiler.send_signal(signal.SIGSTOP)  # The exit must not wait for it.
            job.communicate("exit\n", timeout=60)
            assert job.returncode == 0 and not compiler.is_running()
    assert not list(tmp_path.rglob("background.*.nbc"))


def test_jobs_share_a_compiler_and_compile_for_themselves_if_it_dies(tmp_path):
    with cold_job(tmp_path) as (job, _, (compiler,)):
        with cold_job(tmp_path) as (_, answer, children):
            assert (answer, children) == ("stand-in", [])
        compiler.kill()
        job.communicate("wait\n", timeout=120)
        assert job.returncode == 0
    with cold_job(tmp_path, DALI_TORCH_BACKGROUND_COMPILE="0") as (_, answer, children):
        assert (answer, children) == ("kernel", [])


def test_the_compiler_does_without_torch():
    script = "import sys; from dali_torch.native.background import compile_now; compile_now(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True).split()
    assert "dali_torch.images.render" in imported and "torch" not in imported


def test_the_ranks_and_workers_of_torchrun_compile_each_kernel_once(tmp_path):
    files = sources.picture_files(tmp_path, 24)
    datasets = [sources.open_pictures(files, rank=rank, world_size=2) for rank in range(2)]
    expected = [digest(dt.DataLoader(each, 4, shuffle=True, seed=1, num_workers=0)) for each in datasets]
    compile_now()
    # A copy of the package whose cache lacks a few kernels, since compiling them all takes long.
    lacking = shutil.ignore_patterns("background.*.nbc", "render.unpack.*", "sampling._feistel.*", "records._extents.*")
    shutil.copytree(PACKAGE, tmp_path / "dali_torch", ignore=lacking)
    (tmp_path / "rank.py").write_text(RANK)
    variables = environment(PYTHONPATH=f"{tmp_path}{os.pathsep}{PACKAGE.parent}")
    subprocess.run([*TORCHRUN, "--nproc_per_node=2", "rank.py", *files], cwd=tmp_path, env=variables, check=True)
    notes = list(map(json.loads, (tmp_path / "notes").read_text().splitlines()))
    compiled = Counter(note["compiled"] for note in notes if "compiled" in note)
    assert compiled["_feistel"] == compiled["_extents"] == max(compiled.values()) == 1 and "unpack" not in compiled
    passes = Counter((note["rank"], note["digest"]) for note in notes if "rank" in note)
    assert passes == dict.fromkeys(enumerate(expected), 2)
    assert list(tmp_path.rglob("background.*.nbc")) and list(tmp_path.rglob("render.unpack.*.nbc"))
