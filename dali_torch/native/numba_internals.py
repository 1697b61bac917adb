"""All that we use of numba and llvmlite beyond their documented interfaces. Importing this checks that it is there."""

from __future__ import annotations

import os
import pickle
from typing import Any

import numba

_CHANGED = (
    f"dali_torch does not work with numba {numba.__version__}, whose internals have changed ({{}})."
    " Upgrade dali_torch, or install an earlier numba."
)

# For a function that only compiled code calls. Without numba's runtime it cannot allocate, and so it counts no
# references to the arrays that it is given.
HELPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
KERNEL_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True}

try:
    from llvmlite.binding import ffi
    from numba.core import cgutils as cgutils
    from numba.core import codegen as codegen
    from numba.core.caching import CompileResultCacheImpl, NullCache
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.serialize import dumps
    from numba.cpython.unsafe.numbers import trailing_zeros as _trailing_zeros

    _LOCKS: tuple[Any, ...] = global_compiler_lock, ffi.lib._lock  # In the order in which numba takes them.
    _reduce, _rebuild = CompileResultCacheImpl.reduce, CompileResultCacheImpl.rebuild
except (ImportError, AttributeError) as error:
    raise ImportError(_CHANGED.format(error)) from error

trailing_zeros: Any = _trailing_zeros


def _take_locks() -> None:
    for lock in _LOCKS:
        lock.__enter__()


def _release_locks() -> None:
    for lock in reversed(_LOCKS):
        lock.__exit__(None, None, None)


# A child has only the thread that forked, so it would wait for ever for a lock that another thread held at the fork.
os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)


class Cache(NullCache):
    """numba's side of a kernel's disk cache. A subclass keeps the bytes, with `read` and `write`."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._codec: Any = None

    def attach(self, dispatcher: Any) -> None:
        """Become the cache of `dispatcher`, which `numba.njit` returned."""
        if not isinstance(getattr(dispatcher, "_cache", None), NullCache):
            raise ImportError(_CHANGED.format("a compiled function has no `_cache`"))
        dispatcher._cache = self

    @property
    def cache_path(self) -> str | None:  # type: ignore[override]
        """The first writable folder of NUMBA_CACHE_DIR, `__pycache__` and the user's cache, as numba chooses."""
        try:
            self._codec = self._codec or CompileResultCacheImpl(self.function)
        except (RuntimeError, OSError):
            return None
        return self._codec.locator.get_cache_path()

    def read(self, folder: str, variant: str) -> bytes | None:
        raise NotImplementedError

    def write(self, folder: str, variant: str, code: bytes) -> None:
        raise NotImplementedError

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        folder = self.cache_path
        code = folder and self.read(folder, _variant(sig, target_context.codegen()))
        return _rebuild(self._codec, target_context, pickle.loads(code)) if code else None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if (folder := self.cache_path) and self._codec.check_cachable(cres):
            self.write(folder, _variant(sig, cres.codegen), dumps(_reduce(self._codec, cres)))


def _variant(signature: Any, generator: Any) -> str:
    """What tells apart the compilations of one function: its argument types, the CPU, and numba's settings."""
    config: Any = numba.config
    return repr((signature, generator.magic_tuple(), config.BOUNDSCHECK, config.OPT))
