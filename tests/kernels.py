"""A pytest plugin. With `--list-kernels`, the types with which the package calls kernels go into `signatures.py`.

Lines are added for what the chosen tests call, and dropped if their kernel is gone or takes other arguments.
"""

import runpy
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numba
import pytest

from dali_torch.native import signatures
from dali_torch.native.ahead import compile_lines
from dali_torch.native.file_lock import locked
from dali_torch.native.numba_internals import Kernel


def listed():
    return set(runpy.run_path(signatures.__file__)["SIGNATURES"].strip().splitlines())


def spelt(kind):
    if isinstance(kind, numba.types.Array):
        return f"{'const ' * (not kind.mutable)}{kind.dtype}[{kind.ndim}{kind.layout}]"
    return f"{kind.dtype}*{kind.count}" if isinstance(kind, numba.types.UniTuple) else str(kind)


def line_of(function, kinds):
    return f"{function.__module__.removeprefix('dali_torch.')}:{function.__name__}({', '.join(map(spelt, kinds))})"


def fits(line):
    with suppress(ImportError, AttributeError, TypeError, numba.NumbaError):
        compile_lines([line])
        return True
    return False


@contextmanager
def noting(path):
    """Appends a line to the file for each kernel that the package has to compile or load, in forked workers too."""
    before = Kernel._compile_for_args

    def note(kernel, *arguments):
        if sys._getframe(1).f_globals["__name__"].startswith("dali_torch."):
            with open(path, "a") as file:
                print(line_of(kernel.py_func, map(kernel.typeof_pyval, arguments)), file=file)
        return before(kernel, *arguments)

    Kernel._compile_for_args = note
    try:
        yield
    finally:
        Kernel._compile_for_args = before


def add(lines):
    path = Path(signatures.__file__)
    with locked(path.with_suffix(".lock")):  # Several processes may share the tests.
        head, known = path.read_text().split('SIGNATURES = """')
        kept = sorted(filter(fits, {*lines, *known.strip('"\n').splitlines()}))
        path.write_text(head + "\n".join(['SIGNATURES = """', *kept, '"""\n']))


def pytest_addoption(parser):
    parser.addoption("--list-kernels", action="store_true", help="update dali_torch/native/signatures.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    if not session.config.getoption("--list-kernels"):
        return (yield)
    with tempfile.NamedTemporaryFile("r") as notes, noting(notes.name):
        try:
            return (yield)
        finally:
            add(notes.read().splitlines())
