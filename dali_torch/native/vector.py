"""SIMD code for numba kernels, written much as with NumPy.

A `traced` function runs once, while the kernel that calls it is compiled. It gets a `Value` for each number and an
`Array` for each contiguous array, and what it does with them becomes that kernel's instructions. Python's own loops
are thereby unrolled; `repeat` makes a real loop. Integers wrap round. LLVM maps the vectors to whatever the CPU has.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import DTypeLike, NDArray

from dali_torch.native.jit import inline, kernel
from dali_torch.native.numba_internals import cgutils

_LINE = 64  # The bytes of a cache line.
LANES = _LINE // 4  # Its int32s, or packed pixels.


def _llvm_type(dtype: DTypeLike, count: int = 0) -> Any:
    dtype = np.dtype(dtype)
    floats = {"f4": ir.FloatType(), "f8": ir.DoubleType(), "b1": ir.IntType(1)}
    element = floats.get(dtype.str[1:], ir.IntType(8 * dtype.itemsize))
    return ir.VectorType(element, count) if count else element


def _operator(signed: str, unsigned: str = "", real: str = "") -> Any:
    def apply(self: Value, other: Any) -> Value:
        name = {"u": unsigned, "f": real}.get(self.dtype.kind) or signed
        return Value(self.builder, getattr(self.builder, name)(self.llvm, self.like(other).llvm), self.dtype)

    return apply


@dataclass(frozen=True)
class Value:
    """A number, or a vector of them. An operator's right side is converted to the type of its left."""

    builder: Any
    llvm: Any
    dtype: np.dtype

    __add__ = __radd__ = _operator("add", real="fadd")
    __mul__ = __rmul__ = _operator("mul", real="fmul")
    __sub__ = _operator("sub", real="fsub")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")

    def __len__(self) -> int:
        """0 for a number."""
        return getattr(self.llvm.type, "count", 0)

    def __neg__(self) -> Value:
        return self.like(0) - self

    def __lt__(self, other: Any) -> Value:
        compare = {"f": self.builder.fcmp_ordered, "i": self.builder.icmp_signed, "u": self.builder.icmp_unsigned}
        return Value(self.builder, compare[self.dtype.kind]("<", self.llvm, self.like(other).llvm), np.dtype(bool))

    def __getitem__(self, lanes: Any) -> Value:
        """A vector of the lanes that a slice or a list names."""
        return shuffle(self, self, np.arange(len(self))[lanes])

    def like(self, other: Any) -> Value:
        """`other` with this type and length. A number, or a list of constants, is repeated as far as needed."""
        if not isinstance(other, Value):
            numbers = np.resize(np.asarray(other).astype(self.dtype), len(self) or ()).tolist()
            return Value(self.builder, ir.Constant(self.llvm.type, numbers), self.dtype)
        other = other.astype(self.dtype)
        return other if len(other) == len(self) else other.repeated(len(self))

    def repeated(self, count: int) -> Value:
        empty = ir.Constant(ir.VectorType(self.llvm.type, 1), None)
        return Value(self.builder, self.builder.insert_element(empty, self.llvm, ir.IntType(32)(0)), self.dtype)[
            [0] * count
        ]

    def astype(self, dtype: DTypeLike) -> Value:
        """Integers are cut or extended, and floats are rounded towards zero."""
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if "f" in (old.kind, new.kind):
            name = "fptosi" if old.kind == "f" else "sitofp"
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return Value(self.builder, getattr(self.builder, name)(self.llvm, _llvm_type(new, len(self))), new)

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as other numbers."""
        count = len(self) * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(self.builder, self.builder.bitcast(self.llvm, _llvm_type(dtype, count)), np.dtype(dtype))

    def byteswap(self) -> Value:
        return Value(self.builder, self.builder.bswap(self.llvm), self.dtype)

    def trailing_zeros(self) -> Value:
        return Value(self.builder, self.builder.cttz(self.llvm, ir.IntType(1)(0)), self.dtype)

    def bits(self) -> Value:
        """A vector of booleans as one int64, with the first lane in the lowest bit."""
        word = self.builder.zext(self.builder.bitcast(self.llvm, ir.IntType(len(self))), ir.IntType(64))
        return Value(self.builder, word, np.dtype(np.int64))

    def minimum(self, other: Any) -> Value:
        return where(self < other, self, other)

    def maximum(self, other: Any) -> Value:
        return where(self < other, self.like(other), self)

    def clip(self, low: Any, high: Any) -> Value:
        return self.maximum(low).minimum(high)


def where(condition: Value, yes: Value, no: Any) -> Value:
    return Value(yes.builder, yes.builder.select(condition.llvm, yes.llvm, yes.like(no).llvm), yes.dtype)


def shuffle(left: Value, right: Any, lanes: Any) -> Value:
    """Some lanes of two vectors, counted through the left one and then the right."""
    order = ir.Constant(_llvm_type(np.int32, np.size(lanes)), np.ravel(lanes).tolist())
    return Value(left.builder, left.builder.shuffle_vector(left.llvm, left.like(right).llvm, order), left.dtype)


def concatenate(left: Value, right: Value) -> Value:
    return shuffle(left, right, range(2 * len(left)))


def instruction(name: str, dtype: DTypeLike, count: int, *operands: Value) -> Value:
    """A call of one of LLVM's intrinsic functions."""
    builder, values = operands[0].builder, [operand.llvm for operand in operands]
    prototype = ir.FunctionType(_llvm_type(dtype, count), [value.type for value in values])
    return Value(
        builder, builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values), np.dtype(dtype)
    )


@dataclass(frozen=True)
class Array:
    """Places are counted in the array's own items, whatever is loaded or stored there."""

    context: Any
    builder: Any
    data: Any
    nbytes: Any
    dtype: np.dtype

    def view(self, dtype: DTypeLike) -> Array:
        return replace(self, dtype=np.dtype(dtype))

    def _pointer(self, at: Value | int, dtype: np.dtype, count: int) -> Any:
        builder = self.builder
        index = Value(builder, self.nbytes, np.dtype(np.int64)).like(at)
        if self.context.enable_boundscheck:
            for byte in (0, max(count, 1) * dtype.itemsize - 1):
                cgutils.do_boundscheck(self.context, builder, (index * self.dtype.itemsize + byte).llvm, self.nbytes)
        items = builder.bitcast(self.data, _llvm_type(self.dtype).as_pointer())
        return builder.bitcast(builder.gep(items, [index.llvm]), _llvm_type(dtype, count).as_pointer())

    def load(self, at: Value | int, count: int = 0, dtype: DTypeLike | None = None) -> Value:
        """A vector of `count` numbers, or else one number."""
        dtype = np.dtype(dtype or self.dtype)
        return Value(self.builder, self.builder.load(self._pointer(at, dtype, count), align=1), dtype)

    def store(self, at: Value | int, value: Value, past_caches: bool = False) -> None:
        """With `past_caches`, `at` must start a cache line."""
        pointer = self._pointer(at, value.dtype, len(value))
        store = self.builder.store(value.llvm, pointer, align=_LINE if past_caches else 1)
        if past_caches:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([ir.IntType(32)(1)]))


def repeat(body: Callable[..., Any], *values: Value) -> list[Value]:
    """Run `again, values = body(*values)`, at least once, until `again` is false. Gives the last values."""
    builder = values[0].builder
    before, top, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(top)
    builder.position_at_end(top)
    carried = [Value(builder, builder.phi(value.llvm.type), value.dtype) for value in values]
    again, results = body(*carried)
    for phi, first, following in zip(carried, values, results, strict=True):
        phi.llvm.add_incoming(first.llvm, before)
        phi.llvm.add_incoming(following.llvm, builder.block)
    builder.cbranch(again.llvm, top, after)
    builder.position_at_end(after)
    return list(results)


def traced(function: Callable[..., Any]) -> Any:
    """Make `function` callable from kernels. It returns nothing, or if it is annotated so, a `Value`, as an int64."""
    signature = inspect.signature(function)
    returns = signature.return_annotation == "Value"

    def emit(context: Any, builder: Any, typed: Any, args: Any) -> Any:
        def wrapped(kind: Any, value: Any) -> Any:
            if not isinstance(kind, types.Array):
                return Value(builder, value, np.dtype(kind.name))
            fields = context.make_array(kind)(context, builder, value)
            return Array(
                context, builder, fields.data, builder.mul(fields.nitems, fields.itemsize), np.dtype(kind.dtype.name)
            )

        result = function(*map(wrapped, typed.args, args))
        return result.astype(np.int64).llvm if returns else context.get_dummy_value()

    def typer(_: Any, *kinds: Any) -> Any:
        kinds = tuple(types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind) for kind in kinds)
        return (types.int64 if returns else types.void)(*kinds), emit

    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    typer.__name__, typer.__wrapped__ = function.__name__, function  # type: ignore[attr-defined]
    return extending.intrinsic(typer)


@kernel
def aligned(count: int, dtype: Any) -> NDArray[Any]:
    """`count` undefined values that start on a cache line, so that no vector of them straddles two."""
    values = np.empty(count + _LINE, dtype)
    start = -np.int64(values.ctypes.data) % _LINE // values.itemsize
    return values[start : start + count]


@inline
def fill_with(values: NDArray[Any], value: int) -> None:
    """`values[:] = value`, which would take numba far longer to compile."""
    for at in range(len(values)):
        values[at] = value
