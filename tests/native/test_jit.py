"""Compiled code on disk is never stale and never fails a run, and a fork never inherits a held compiler lock."""

import multiprocessing
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numba
import pytest

import dali_torch
from dali_torch.native import numba_internals
from dali_torch.native.code_cache import CodeCache
from dali_torch.native.jit import kernel

PACKAGE = Path(dali_torch.__file__).parent
FILES = {
    "settings.py": "STEP = 1\nSCALE = 1\nUNUSED = 1\n",
    "helper.py": """
from dali_torch import settings
from dali_torch.native.jit import inline
from dali_torch.settings import STEP

@inline
def helper(value):
    return value * settings.SCALE + STEP + 10
""",
    "outer.py": """
from dali_torch.helper import helper
from dali_torch.native.jit import kernel

@kernel
def outer(value):
    return helper(value)
""",
}
REPORT = "print(outer(100), 'loaded' if outer.stats.cache_hits else 'compiled')"


@pytest.fixture
def package(tmp_path):
    """A package with our compiler settings, and a kernel whose helper and constants are in other files."""
    root = tmp_path / "dali_torch"
    shutil.copytree(PACKAGE / "native", root / "native", ignore=shutil.ignore_patterns("__pycache__"))
    for name, source in {**FILES, "__init__.py": ""}.items():
        (root / name).write_text(source)
    return root


def environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables


def script(after_import):
    return f"from dali_torch.outer import outer\n{after_import}\n{REPORT}"


def run(package, after_import="", **variables):
    command = [sys.executable, "-B", "-c", script(after_import)]
    done = subprocess.run(command, cwd=package.parent, env=environment(**variables), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def edit(path, old, new):
    """With the same size and time, as an installer may leave them."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_code_is_compiled_again_when_what_it_was_made_from_changes(package):
    assert run(package) == "111 compiled"
    edit(package / "settings.py", "UNUSED = 1", "UNUSED = 2")
    assert run(package) == "111 loaded"
    edit(package / "helper.py", "+ 10", "+ 20")
    assert run(package) == "121 compiled"
    edit(package / "settings.py", "STEP = 1", "STEP = 2")
    assert run(package) == "122 compiled"
    edit(package / "settings.py", "SCALE = 1", "SCALE = 2")
    assert run(package) == "222 compiled"
    assert len(list((package / "__pycache__").iterdir())) == 2  # For this CPU, and for any.
    assert run(package, NUMBA_BOUNDSCHECK="1") == "222 compiled"


def test_a_job_that_runs_through_an_upgrade_leaves_no_old_code_for_the_next(package):
    upgrade = f"open({str(package / 'helper.py')!r}, 'w').write({FILES['helper.py'].replace('+ 10', '+ 20')!r})"
    assert run(package, upgrade) == "111 compiled"
    assert run(package) == "121 compiled"


def double(value):
    return 2 * value


def fresh_call():
    """What a new process would get, and whether from the disk."""
    compiled = kernel(double)
    return compiled(21), bool(compiled.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return CodeCache(double).folder


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: os.urandom(len(data)),
    "machine code": lambda data: data.replace(b"\x7fELF", b"\x7fELG")[:-1] + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(folder, damage):
    assert fresh_call() == (42, False)
    for file in list(folder.iterdir()):
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [fresh_call(), fresh_call()] == [(42, False), (42, True)]


def test_a_file_that_can_be_neither_read_nor_replaced_is_passed_over(folder):
    fresh_call()
    for file in (files := sorted(folder.iterdir())):
        file.unlink()
        file.mkdir()
    assert fresh_call() == (42, False)
    assert sorted(folder.iterdir()) == files


def test_a_full_disk_leaves_no_partial_file(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = fresh_call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (42, False) and not list(folder.iterdir())


def test_kernels_run_where_no_folder_is_writable(package):
    (package / "__pycache__").touch()  # A file in the folder's place stops root too.
    assert run(package, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == "111 compiled"


def test_a_folder_that_has_become_read_only_is_still_read(package, tmp_path):
    assert run(package) == "111 compiled"
    refuse = "import tempfile; tempfile.TemporaryFile = lambda dir: open('/', 'w')"  # Permissions do not stop root.
    assert run(package, refuse, HOME=str(tmp_path / "another")) == "111 loaded"


def test_another_cpu_needs_only_its_machine_code_made(package):
    assert run(package) == "111 compiled"
    before = set((package / "__pycache__").iterdir())
    assert run(package, NUMBA_CPU_NAME="generic") == "111 loaded"
    assert len(set((package / "__pycache__").iterdir()) - before) == 1
    assert run(package, NUMBA_CPU_NAME="generic") == "111 loaded"


def test_code_that_chose_by_a_feature_is_not_used_on_a_cpu_that_differs_in_it(package):
    feature = "avx" if platform.machine() == "x86_64" else "crc"
    ask = f"from dali_torch.native.numba_internals import cpu_has; cpu_has({feature!r})"
    assert run(package, ask, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=f"+{feature}") == "111 compiled"
    assert run(package, NUMBA_CPU_NAME="generic") == "111 compiled"


@pytest.mark.parametrize("dies", [False, True])
def test_a_process_waits_for_the_one_that_is_compiling_and_takes_over_if_that_dies(package, dies):
    stall = f"""
from dali_torch.outer import outer
compile = outer._compiler.compile
outer._compiler.compile = lambda *types: (input("compiling\\n"), compile(*types))[1]
{REPORT}"""
    options = {"cwd": package.parent, "env": environment(), "text": True, "stdout": subprocess.PIPE}
    wait = "import time; time.sleep = lambda seconds, sleep=time.sleep: (print('waiting', flush=True), sleep(seconds))"
    with subprocess.Popen([sys.executable, "-uBc", stall], stdin=subprocess.PIPE, **options) as first:
        assert first.stdout.readline() == "compiling\n"
        with subprocess.Popen([sys.executable, "-Bc", script(wait)], **options) as second:
            assert second.stdout.readline() == "waiting\n"
            first.kill() if dies else first.communicate("\n")
            assert second.stdout.readlines()[-1] == f"111 {'compiled' if dies else 'loaded'}\n"
    assert {path.suffix for path in (package / "__pycache__").iterdir()} == {".nbc"}


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("lock", numba_internals._LOCKS, ids=["numba", "llvm"])
def test_a_child_can_compile_though_another_thread_was_compiling_at_the_fork(folder, lock):
    held, forked = threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            forked.wait(0.5)

    thread, child = threading.Thread(target=hold), multiprocessing.get_context("fork").Process(target=fresh_call)
    thread.start()
    held.wait()
    child.start()
    forked.set()
    thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    (after := threading.Thread(target=fresh_call, daemon=True)).start()  # The parent has let go of the locks too.
    after.join(60)
    assert not after.is_alive()


def test_a_numba_with_other_internals_is_named():
    script = "import numba.core.caching as caching; del caching.NullCache; import dali_torch.native.jit"
    done = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert re.search(r"ImportError: dali_torch does not work with numba .*NullCache.*earlier numba", done.stderr)


def test_one_module_imports_numbas_internals():
    private = re.compile(r"^\s*(from|import) (numba\.(?!extending\b)|llvmlite\.binding)", re.MULTILINE)
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["numba_internals.py"]
