"""All that we use of numba and llvmlite beyond their documented interfaces. Importing this checks that it is there."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any, Protocol, cast

import numba

_CHANGED = (
    f"dali_torch does not work with numba {numba.__version__}, whose internals have changed ({{}})."
    " Upgrade dali_torch, or install an earlier numba."
)

# For a function that only compiled code calls. Without numba's runtime it cannot allocate, and so it counts no
# references to the arrays that it is given.
HELPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
KERNEL_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True}

config: Any = numba.config

try:
    from llvmlite.binding import ffi
    from numba.core import cgutils as cgutils
    from numba.core import codegen
    from numba.core.caching import NullCache
    from numba.core.compiler import CompileResult
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import CPUDispatcher
    from numba.core.runtime import rtsys
    from numba.core.serialize import dumps
    from numba.cpython.unsafe.numbers import trailing_zeros as _trailing_zeros

    _LOCKS: tuple[Any, ...] = global_compiler_lock, ffi.lib._lock  # In the order in which numba takes them.
    for _name in ("_optimize_functions", "_optimize_final_module", "_finalize_final_module", "get_pointer_to_function"):
        getattr(codegen.JITCodeLibrary, _name)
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


#: What `cpu_has` has answered. Code that was made with these answers suits any CPU that gives the same ones.
_answers: dict[str, bool] = {}


@cache
def _features() -> list[str]:
    chosen = config.CPU_FEATURES
    return (codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


def cpu_has(feature: str) -> bool:
    """Whether the CPU that numba compiles for has a feature, by LLVM's name for it, such as "avx2"."""
    return _answers.setdefault(feature, f"+{feature}" in _features())


class _NoEnvironments:
    def set_env(self, name: str, environment: Any) -> None:
        """A function's environment is stored in its machine code, and a piece has none."""


class _Library(codegen.JITCodeLibrary):
    """A function's LLVM code, which is optimised and made into machine code only if Python is going to call it.

    numba does both for every function, and again in each of its callers and in theirs.
    """

    _codegen: Any
    _final_module: Any
    portable = b""  # The bitcode before it was optimised for this CPU.
    _waiting = False

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        if getattr(self, "_compiled_object", None):  # Machine code from the disk.
            super()._finalize_final_module()
        else:
            self._finalized = self._waiting = True

    @property
    def codegen(self) -> Any:
        return _NoEnvironments() if self._waiting else self._codegen

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if self._waiting:
            defined = list(self.get_defined_functions())
            if all(function.name != name for function in defined):
                return 0
            self.portable, self._waiting = self._final_module.as_bitcode(), False
            for function in defined:
                if function.linkage.name == "linkonce_odr":  # A copy of a callee, which LLVM may now reshape or drop.
                    function.linkage = "internal"
            self._optimize()
            self.enable_object_caching()
            super()._finalize_final_module()
        return super().get_pointer_to_function(name)

    def _optimize(self) -> None:
        passes = self._codegen._module_pass_manager()
        if isinstance(passes, tuple):
            passes[0].run(self._final_module, passes[1])
        else:  # Older releases of numba use LLVM's legacy pass manager.
            passes.run(self._final_module)


class Piece(CPUDispatcher):
    """A function that only compiled code calls."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile it again for each constant that it is given. LLVM makes use of those by itself."""
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)


class Store(Protocol):
    """Where the compilations of one function are kept. A variant is what tells them apart."""

    def read(self, variant: str) -> bytes | None: ...

    def write(self, variant: str, code: bytes) -> None: ...

    def lock(self, variant: str) -> AbstractContextManager[object]: ...


class _Cache(NullCache):
    """Keeps machine code for this CPU, and bitcode from which another CPU's is made in a fraction of the time."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.until_saved = ExitStack()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        portable, native = _variants(sig)
        if not (code := self.store.read(native)):
            self.until_saved.enter_context(self.store.lock(native))
            code = self.store.read(native)
        if code:
            return CompileResult._rebuild(target_context, *pickle.loads(code))
        if code := self.store.read(portable):
            answers, state = pickle.loads(code)
            if all(cpu_has(feature) == answer for feature, answer in answers.items()):
                result = CompileResult._rebuild(target_context, *state)
                self.store.write(native, dumps(result._reduce()))
                return result
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # Those are addresses in this process.
            (portable, native), state = _variants(sig), cres._reduce()
            bitcode = cres.library.name, "bitcode", cres.library.portable
            self.store.write(portable, dumps((dict(_answers), (bitcode, *state[1:]))))
            self.store.write(native, dumps(state))


def _variants(signature: Any) -> tuple[str, str]:
    """For any CPU and for this one: the argument types, the processor, and numba's settings."""
    family, *model = cast(Any, CPUDispatcher.targetdescr).target_context.codegen().magic_tuple()
    portable = signature, family, config.BOUNDSCHECK, config.OPT
    return repr(portable), repr((*portable, model))


def this_machine() -> str:
    """Equal in processes that can use each other's machine code."""
    return _variants(None)[1]


class Kernel(CPUDispatcher):
    """A function that Python calls. Compiled code that calls it gets `piece`, which needs no machine code."""

    piece: Any = None
    substitute: Callable[[], Any] | None = None  # It may give a function to call in place of compiling.
    targetctx: Any

    def keep_in(self, store: Store) -> None:
        if not isinstance(getattr(self, "_cache", None), NullCache):
            raise ImportError(_CHANGED.format("a compiled function has no `_cache`"))
        self._cache = _Cache(store)

    def is_stored(self, signature: Any) -> bool:
        return isinstance(self._cache, _Cache) and bool(self._cache.store.read(_variants(signature)[1]))

    @property
    def _numba_type_(self) -> Any:
        return numba.types.Dispatcher(self.piece or self)

    def _compile_for_args(self, *args: Any, **kws: Any) -> Any:
        stand_in = self.substitute and self.substitute()
        return stand_in or super()._compile_for_args(*args, **kws)  # type: ignore[misc]

    def compile(self, sig: Any) -> Any:
        with global_compiler_lock, getattr(self._cache, "until_saved", nullcontext()):
            rtsys.initialize(self.targetctx)  # numba's runtime needs its machine code, and so a library of numba's.
            generator = self.targetctx.codegen()
            before, generator._library_class = generator._library_class, _Library
            try:
                return super().compile(sig)
            finally:
                generator._library_class = before
