"""After `dali-torch warm`, a job compiles nothing. Before it, stand-ins give the same batches as the kernels."""

import inspect
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import dali_torch
from dali_torch.native.code_cache import CodeCache
from dali_torch.native.numba_internals import Kernel, Piece
from tests.kernels import add, line_of, listed

PACKAGE = Path(dali_torch.__file__).parent
UPDATE = "Run `pytest --list-kernels` on this file, and on any tests that call a new kernel."


def python(*arguments, **variables):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=PACKAGE.parent, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def warmed(tmp_path_factory, pytestconfig):
    """The report of some jobs after the command. It uses the usual cache, which other tests would fill anyway."""
    pytest.importorskip("pyarrow")
    if pytestconfig.getoption("--list-kernels"):
        add(python("tests.native.jobs", tmp_path_factory.mktemp("listing"))["called"])
    assert python("dali_torch", "warm", "--json")["kernels"] == len(listed())
    folder = tmp_path_factory.mktemp("jobs")
    variables = {"HOME": str(folder), "DALI_TORCH_CACHE": str(folder), "DALI_TORCH_BACKGROUND_COMPILE": "1"}
    return python("tests.native.jobs", folder, **variables)


def test_jobs_compile_nothing_afterwards(warmed):
    assert len(warmed["called"]) > 40 and not set(warmed["called"]) - listed(), UPDATE
    assert warmed["compiled"] == [] and warmed["rendered"]


def test_stand_ins_give_the_same_batches(warmed, tmp_path):
    meanwhile = python("tests.native.jobs", tmp_path, "--stand-ins")
    assert meanwhile["digests"] == warmed["digests"] and not meanwhile["rendered"]
    avoided = "formats.jpeg.crop", "formats.jpeg.seek", "images.crops"
    assert not [line for line in meanwhile["called"] if line.startswith(avoided)]


def test_each_kernel_is_listed_or_is_part_of_another():
    pytest.importorskip("pyarrow")
    paths = [path.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("*.py") if "\n@kernel" in path.read_text()]
    modules = [import_module(".".join(path.with_suffix("").parts)) for path in paths]
    compiled = {each for module in modules for each in vars(module).values() if isinstance(each, Kernel | Piece)}
    parts = set()
    for function in (each.py_func for each in compiled):
        names, scope = function.__code__.co_names, function.__globals__
        scopes = [scope, *(vars(scope[name]) for name in names if inspect.ismodule(scope.get(name)))]
        parts |= {id(each.get(name)) for each in scopes for name in names}
    lone = {line_of(each.py_func, ())[:-2] for each in compiled if isinstance(each, Kernel) and id(each) not in parts}
    assert not lone - {line.partition("(")[0] for line in listed()}, UPDATE


def test_the_command_says_when_nothing_can_be_saved(monkeypatch):
    from dali_torch.cli import warm

    monkeypatch.setattr(CodeCache, "folder", None)
    with pytest.raises(OSError, match="Set NUMBA_CACHE_DIR"):
        warm.run()
