"""A vector of 16 int32s for numba kernels. LLVM maps it to whatever SIMD the CPU has.

It has `+`, `-`, `*`, `|`, `&`, `<<` and `>>`, with another vector or an integer on the right. They wrap round.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from dali_torch.native.jit import I32, address, kernel

intrinsic: Any = extending.intrinsic

LANES = 16
_INTS = ir.VectorType(ir.IntType(32), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="dali_torch.native.vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _INTS)


_vector = _Vector()


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_INTS, lanes))


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _define(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typed(_: Any) -> Any:
        return lambda left, right: _vector if left == _vector and isinstance(right, (_Vector, types.Integer)) else None

    @lower_builtin(operation, _Vector, _Vector)
    @lower_builtin(operation, _Vector, types.Integer)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (left, right), other = args, signature.args[1]
        right = right if other == _vector else _splat(builder, context.cast(builder, right, other, types.int32))
        return getattr(builder, instruction)(left, right)


for _name, _instruction in {
    "add": "",
    "sub": "",
    "mul": "",
    "or_": "",
    "and_": "",
    "lshift": "shl",
    "rshift": "ashr",
}.items():
    _define(getattr(operator, _name), _instruction or _name)


@kernel
def aligned(count: int) -> I32:
    """`count` zeros that start on a cache line, so that no vector of them straddles two."""
    values = np.zeros(count + LANES, np.int32)
    start = -np.int64(values.ctypes.data) % (4 * LANES) // 4
    return values[start : start + count]


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0])

    return _vector(types.int32), emit


@intrinsic
def load_ints(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, data, args[0], args[1], LANES, _INTS), align=4)

    return _vector(data, types.int64), emit


@intrinsic
def load_bytes(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(address(context, builder, data, args[0], args[1], LANES, _BYTES), align=1)
        return builder.zext(loaded, _INTS)

    return _vector(data, types.int64), emit


@intrinsic
def load_pairs(_: Any, data: Any, at: Any) -> Any:
    """Load 32 bytes, two to a lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), LANES)
        loaded = builder.load(address(context, builder, data, args[0], args[1], 2 * LANES, shorts), align=1)
        return builder.zext(loaded, _INTS)

    return _vector(data, types.int64), emit


@intrinsic
def load_scaled(_: Any, data: Any, at: Any, factor: Any) -> Any:
    """Load 16 int16s and multiply them by `factor`. Each product wraps round in 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), LANES)
        loaded = builder.load(address(context, builder, data, args[0], args[1], LANES, shorts), align=2)
        return builder.sext(builder.mul(loaded, _splat(builder, args[2])), _INTS)

    return _vector(data, types.int64, types.int16), emit


@intrinsic
def to_level(_: Any, vector: Any) -> Any:
    """Clamp each lane to the range 0 to 255."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for beyond, bound in (("<", 0), (">", 255)):
            limit = ir.Constant(_INTS, [bound] * LANES)
            value = builder.select(builder.icmp_signed(beyond, value, limit), limit, value)
        return value

    return _vector(_vector), emit


def _store(context: Any, builder: Any, data: Any, args: Any, count: int, value: Any) -> Any:
    builder.store(value, address(context, builder, data, args[0], args[1], count, value.type), align=1)
    return context.get_dummy_value()


@intrinsic
def store_ints(_: Any, data: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _store(context, builder, data, args, LANES, args[2])

    return types.void(data, types.int64, _vector), emit


@intrinsic
def store_bytes(_: Any, data: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _store(context, builder, data, args, LANES, builder.trunc(args[2], _BYTES))

    return types.void(data, types.int64, _vector), emit


@intrinsic
def store_interleaved(_: Any, data: Any, at: Any, even: Any, odd: Any) -> Any:
    """Store the lanes of two vectors by turns, in an array of bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        order = ir.Constant(ir.VectorType(ir.IntType(32), 2 * LANES), lanes)
        return _store(context, builder, data, args, 8 * LANES, builder.shuffle_vector(args[2], args[3], order))

    return types.void(data, types.int64, _vector, _vector), emit


@intrinsic
def copy_to_ff(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copy `4 * LANES` bytes, and give the number of them that come before the first 0xFF."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunk = ir.VectorType(ir.IntType(8), 4 * LANES)
        loaded = builder.load(address(context, builder, source, args[2], args[3], chunk.count, chunk), align=1)
        _store(context, builder, target, args, chunk.count, loaded)
        found = builder.icmp_unsigned("==", loaded, ir.Constant(chunk, [-1] * chunk.count))
        return builder.cttz(builder.bitcast(found, ir.IntType(chunk.count)), ir.IntType(1)(0))

    return types.int64(target, types.int64, source, types.int64), emit


@intrinsic
def add_pairs(_: Any, left: Any, right: Any) -> Any:
    """Of the eight RGBX pixels of two vectors, the four sums of neighbours."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even, odd = ([8 * (lane // 4) + lane % 4 + shift for lane in range(LANES)] for shift in (0, 4))
        return builder.add(_shuffle(builder, args[0], args[1], even), _shuffle(builder, args[0], args[1], odd))

    return _vector(_vector, _vector), emit


@intrinsic
def stream_channel(_: Any, out: Any, pixels: Any, at: Any, channel: Any, scale: Any, shift: Any) -> Any:
    """Store `value * scale + shift` for one channel of 16 packed pixels, past the CPU's caches.

    `out[at]` must start a cache line.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = ir.VectorType(ir.FloatType(), LANES)
        packed = builder.load(address(context, builder, pixels, args[1], args[2], LANES, _INTS), align=4)
        bits = _splat(builder, builder.mul(args[3], args[3].type(8)))
        values = builder.sitofp(builder.and_(builder.lshr(packed, bits), ir.Constant(_INTS, [0xFF] * LANES)), floats)
        values = builder.fadd(builder.fmul(values, _splat(builder, args[4])), _splat(builder, args[5]))
        store = builder.store(values, address(context, builder, out, args[0], args[2], LANES, floats), align=4 * LANES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(out, pixels, types.int64, types.int32, types.float32, types.float32), emit


@intrinsic
def pack_rgb(_: Any, pixels: Any, to: Any, source: Any, at: Any, reverse: Any) -> Any:
    """Store 16 pixels of three bytes each as packed pixels."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triples, quads = ir.VectorType(ir.IntType(8), 3 * LANES), ir.VectorType(ir.IntType(32), 4 * LANES)
        loaded = builder.load(address(context, builder, source, args[2], args[3], 3 * LANES, triples), align=1)
        lanes = [3 * (byte // 4) + min(byte % 4, 2) for byte in range(4 * LANES)]
        packed = builder.bitcast(builder.shuffle_vector(loaded, loaded, ir.Constant(quads, lanes)), _INTS)
        packed = builder.select(args[4], _shuffle(builder, packed, packed, list(range(LANES))[::-1]), packed)
        return _store(context, builder, pixels, args, LANES, packed)

    return types.void(pixels, types.int64, source, types.int64, types.boolean), emit
