"""Compiled kernels on disk, one file for each kernel and variant of it.

numba's own cache notices a change only in a kernel's own file, though the machine code holds copies of helpers and
constants from other files, and it raises when its files are damaged or cannot be written. Here a file starts with a
digest of its code and of all that the code was made from. If that does not match, the kernel is compiled again.
"""

from __future__ import annotations

import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import EnumMeta
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
import xxhash

from dali_torch.native.file_lock import locked
from dali_torch.native.numba_internals import config

_KERNEL_MARKS = (b"@kernel", b"@inline", b"@traced", b"= kernel(", b"= inline(", b"import numba", b"from numba")
_DIGEST_BYTES = 16


def _digest_of_sources() -> bytes | None:
    """Of the compilers' versions, and each file of the package that has compiled code. None without the sources."""
    paths = []
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = set(folders) - {"__pycache__"}
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py") and name[0] != "."]
    digest = xxhash.xxh3_128(f"{numba.__version__} {llvmlite.__version__} {np.__version__}".encode())
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            source = file.read()
        if any(mark in source for mark in _KERNEL_MARKS):
            digest.update(source)
    return digest.digest() if paths else None


# Taken at import: a job that is running during an upgrade must not file its old code under the new sources.
_SOURCES = _digest_of_sources()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _constants(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """The global values that a kernel and its helpers read, which may come from files with no compiled code."""
    names, scopes = list(_names(function.__code__)), [function.__globals__]
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if isinstance(value, ModuleType):
                if value.__name__.startswith("dali_torch") and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
            elif isinstance(value, np.ndarray):
                yield value.tobytes()
            elif isinstance(value, int | float | str | bytes | tuple | np.generic | EnumMeta):
                yield repr(list(value) if isinstance(value, EnumMeta) else value).encode()
            elif callable(value) and isinstance(helper := inspect.unwrap(value), FunctionType) and helper not in seen:
                seen.add(helper)
                yield from _constants(helper, seen) if helper.__module__.startswith("dali_torch") else ()


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _folders(source: Path) -> list[Path]:
    """Where the kernels of a folder of sources may be kept, as numba orders them."""
    name = f"{source.name}_{xxhash.xxh3_64_hexdigest(os.fsencode(source))}"
    chosen = [Path(config.CACHE_DIR, name)] if config.CACHE_DIR else []
    return [*chosen, source / "__pycache__", platformdirs.user_cache_path("numba") / name]


class CodeCache:
    """A file that is stale, damaged, unreadable or unwritable costs a compilation, and never an error.

    Code goes to the first writable folder. Those before it are read too: they may be in a read-only image.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._source = Path(os.path.abspath(function.__code__.co_filename)).parent

    @property
    def folder(self) -> Path | None:
        return next(filter(_writable, _folders(self._source)), None) if _SOURCES else None

    def read(self, variant: str) -> bytes | None:
        for folder in _folders(self._source) if _SOURCES else ():
            with suppress(OSError):
                stored = self._path(folder, variant).read_bytes()
                if stored[:_DIGEST_BYTES] == self._digest(variant, code := stored[_DIGEST_BYTES:]):
                    return code
            if _writable(folder):
                break
        return None

    def write(self, variant: str, code: bytes) -> None:
        if not (folder := self.folder):
            return
        path = self._path(folder, variant)
        partial = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        with suppress(OSError):
            try:
                partial.write_bytes(self._digest(variant, code) + code)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def lock(self, variant: str) -> AbstractContextManager[object]:
        """Waits while another process compiles this variant."""
        return locked(path) if (path := self.lock_path(variant)) else nullcontext()

    def lock_path(self, variant: str) -> Path | None:
        return self._path(folder, variant).with_suffix(".lock") if (folder := self.folder) else None

    def _path(self, folder: Path, variant: str) -> Path:
        """The name leaves out the sources, so that new code replaces the old and the folder does not grow."""
        name = f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"
        return folder / f"{name}.{sys.implementation.cache_tag}.{xxhash.xxh3_64_hexdigest(variant.encode())}.nbc"

    def _digest(self, variant: str, code: bytes) -> bytes:
        constants = _constants(self.function, set())
        name = f"{self.function.__qualname__} {variant}".encode()
        return xxhash.xxh3_128_digest(b"\0".join([_SOURCES or b"", name, *constants, code]))
