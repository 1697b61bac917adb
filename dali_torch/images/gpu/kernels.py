# mypy: ignore-errors
"""A JPEG decoder and a resize in Triton, with the very arithmetic of libjpeg-turbo and Pillow.

All work in one int32 `space`. `places` has a row for each picture, which says where in it that picture's parts are.
In a grid of two axes, the second counts pictures, and the programs along the first take turns at a picture's work.
"""

from __future__ import annotations

import triton
import triton.language as tl

from dali_torch.formats.jpeg import region, tiles
from dali_torch.images import window
from dali_torch.images.gpu import packing

# The columns of `places`.
PACK, FILTER, TILE_COUNT, COEFFICIENTS, PIXELS, PIXEL_COUNT, PLACE_WORDS = map(tl.constexpr, range(7))
# Triton's cache notices a change in a `constexpr`, and in no other global.
COLUMNS, TOP, LEFT, WIDE = map(tl.constexpr, (region.COLUMNS, region.TOP, region.LEFT, region.WIDE))
TALL, LAST_ROW, LAST_COLUMN = map(tl.constexpr, (region.TALL, region.LAST_ROW, region.LAST_COLUMN))
WORDS, BLOCKS, TILE_MCUS, RESTART = map(tl.constexpr, (tiles.WORDS, tiles.BLOCKS, tiles.TILE_MCUS, tiles.RESTART))
WIDTH, STEPS, TILES, TILE_WORDS = map(tl.constexpr, (tiles.WIDTH, tiles.STEPS, tiles.TILES, tiles.TILE_WORDS))
CODES, CODE_WORDS, WEIGHT_BITS = map(tl.constexpr, (tiles.CODES, tiles.CODE_WORDS, window.WEIGHT_BITS))
ROWS_FIRST, TAPS, COUNT = map(tl.constexpr, (packing.ROWS_FIRST, packing.TAPS, packing.COUNT))
EXTENT, STRIDE, AXIS_WORDS = map(tl.constexpr, (packing.EXTENT, packing.STRIDE, packing.AXIS_WORDS))


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _big_endian(pack: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    word = tl.load(pack + at, mask, other=0).to(tl.uint32)
    return (word << 24 | (word & 0xFF00) << 8 | word >> 8 & 0xFF00 | word >> 24).to(tl.uint64)


@triton.jit
def _symbol(table: tl.tensor, code: tl.tensor) -> tl.tuple:
    """The symbol whose code begins 16 bits, and that code's length, by a binary search of the lengths."""
    shorter, entry = tl.zeros_like(code), tl.zeros_like(code)
    for level in tl.static_range(4):
        tried = tl.load(table + shorter + (8 >> level))
        reached = tried >> 8 <= code
        shorter, entry = tl.where(reached, shorter + (8 >> level), shorter), tl.where(reached, tried, entry)
    number = entry + (code - (entry >> 8) >> 15 - shorter) & 0xFF
    return tl.load(table + 16 + (number >> 2)) >> 8 * (number & 3) & 0xFF, shorter + 1


@triton.jit
def read_coefficients(space: tl.tensor, halves: tl.tensor, places: tl.tensor, LANES: tl.constexpr) -> None:
    """Huffman decoding and dequantisation, into blocks of 64 int16 that start as zeros. Each lane has a tile."""
    place = places + tl.program_id(1) * PLACE_WORDS
    pack, count = space + tl.load(place + PACK), tl.load(place + TILE_COUNT)
    out, first = halves + 2 * tl.load(place + COEFFICIENTS), tl.program_id(0) * LANES
    while first < count:
        words, interval = tl.load(pack + WORDS), tl.load(pack + RESTART)
        blocks, luma_blocks = tl.load(pack + BLOCKS), 1 << tl.load(pack + WIDE) + tl.load(pack + TALL)
        columns, tile_mcus = tl.load(pack + COLUMNS), tl.load(pack + TILE_MCUS)
        row_tiles, wanted = tl.cdiv(columns, tile_mcus), first + tl.arange(0, LANES)
        tile = tl.minimum(wanted, count - 1)
        column = tile % row_tiles * tile_mcus
        block = (tile // row_tiles * columns + column) * blocks
        stop = block + tl.where(wanted < count, tl.minimum(tile_mcus, columns - column) * blocks, 0)
        record = pack + TILES + tile * TILE_WORDS
        position, until_restart = tl.load(record), tl.load(record + 4)
        luma, blue, red = tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)

        # `bits` has the next `held` bits at its top.
        word, held = position >> 5, 32 - (position & 31)
        bits = _big_endian(pack, word, word < words) << (64 - held).to(tl.uint64)
        in_mcu, zigzag = tl.zeros_like(tile), tl.zeros_like(tile)
        while tl.max(stop - block) > 0:
            short = held < 32
            word += short.to(tl.int32)
            bits |= _big_endian(pack, word, short & (word < words)) << tl.maximum(32 - held, 0).to(tl.uint64)
            held += tl.where(short, 32, 0)

            component, is_dc = tl.maximum(in_mcu - luma_blocks + 1, 0), zigzag == 0
            table = pack + CODES + (2 * component + tl.where(is_dc, 0, 1)) * CODE_WORDS
            symbol, length = _symbol(table, (bits >> 48).to(tl.int32))
            run, size = symbol >> 4, symbol & 15
            extra = (bits << length.to(tl.uint64) >> 48).to(tl.int32)
            value = (extra >> 16 - size) - tl.where(extra < 0x8000, (1 << size) - 1, 0)

            value += tl.where(is_dc, tl.where(component == 0, luma, tl.where(component == 1, blue, red)), 0)
            luma = tl.where(is_dc & (component == 0), value, luma)
            blue = tl.where(is_dc & (component == 1), value, blue)
            red = tl.where(is_dc & (component == 2), value, red)
            step = tl.load(pack + STEPS + 64 * component + tl.minimum(zigzag + run, 63))
            tl.store(out + 64 * block + (step & 63), (value * (step >> 6)).to(tl.int16), (block < stop) & (value != 0))

            zigzag += run + 1
            ends_block = (zigzag >= 64) | ((size == 0) & (run != 15) & ~is_dc)
            ends_mcu = ends_block & (in_mcu == blocks - 1)
            restarts = ends_mcu & (until_restart == 1)
            zigzag, block = tl.where(ends_block, 0, zigzag), block + ends_block.to(tl.int32)
            in_mcu = tl.where(ends_mcu, 0, in_mcu + ends_block.to(tl.int32))
            until_restart = tl.where(restarts, interval, until_restart - ends_mcu.to(tl.int32))
            luma, blue, red = tl.where(restarts, 0, luma), tl.where(restarts, 0, blue), tl.where(restarts, 0, red)
            taken = length + size + tl.where(restarts, held - length - size & 7, 0)
            bits, held = bits << taken.to(tl.uint64), held - taken
        first += tl.num_programs(0) * LANES


@triton.jit(do_not_specialize=["count"])
def inverse_dct(blocks: tl.tensor, cosines: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> None:
    """Turns `count` blocks of coefficients into samples, in place. Each lane has a row of a block."""
    row, across = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None], tl.arange(0, 8)[None, :]
    real = row >> 3 < count
    total = tl.full((LANES, 8), 1 << 10, tl.int32)
    for frequency in tl.static_range(8):
        coefficients = tl.load(blocks + ((row >> 3) * 8 + frequency) * 8 + across, real, other=0)
        total += tl.load(cosines + 8 * (row & 7) + frequency) * coefficients.to(tl.int32)
    total, samples = total >> 11, tl.zeros_like(total)
    for column in tl.static_range(8):
        sample = tl.sum(total * tl.load(cosines + 8 * column + across), 1, keep_dims=True)
        samples = tl.where(across == column, sample, samples)
    tl.debug_barrier()
    tl.store(blocks + 8 * row + across, _clamp((samples + (1 << 17) >> 18) + 128, 0, 255).to(tl.int16), real)


@triton.jit
def _neighbours(
    pixel: tl.tensor, halved: tl.tensor, last: tl.tensor, pitch: tl.tensor, stride: tl.constexpr
) -> tl.tuple:
    """Along one axis, the offsets of the nearest colour sample and of the next nearest. MCUs are `pitch` apart."""
    near = pixel >> halved
    far = _clamp(near + halved * (2 * (pixel & 1) - 1), 0, last)
    return (near >> 3) * pitch + (near & 7) * stride, (far >> 3) * pitch + (far & 7) * stride


@triton.jit
def _upsampled(samples: tl.tensor, rows: tl.tuple, columns: tl.tuple, bias: tl.tensor, colour: tl.tensor) -> tl.tensor:
    """libjpeg's triangle filter, centred on zero."""
    total = bias
    for corner in tl.static_range(4):
        sample = tl.load(samples + rows[corner >> 1] + columns[corner & 1], colour, other=128).to(tl.int32)
        total += sample * (3 - (corner & 2)) * (3 - 2 * (corner & 1))
    return (total >> 4) - 128


@triton.jit
def to_pixels(space: tl.tensor, halves: tl.tensor, places: tl.tensor, LANES: tl.constexpr) -> None:
    """The box's pixels, packed as `render` packs them."""
    place = places + tl.program_id(1) * PLACE_WORDS
    pack, count = space + tl.load(place + PACK), tl.load(place + PIXEL_COUNT)
    samples, out = halves + 2 * tl.load(place + COEFFICIENTS), space + tl.load(place + PIXELS)
    first = tl.program_id(0) * LANES
    while first < count:
        wide, tall, width = tl.load(pack + WIDE), tl.load(pack + TALL), tl.load(pack + WIDTH)
        mcu, colours = 64 * tl.load(pack + BLOCKS), 64 << wide + tall
        mcu_row, pixel = mcu * tl.load(pack + COLUMNS), tl.minimum(first + tl.arange(0, LANES), count - 1)
        y, x = pixel // width + tl.load(pack + TOP), pixel % width + tl.load(pack + LEFT)
        block = (y >> 3 + tall) * mcu_row + (x >> 3 + wide) * mcu + 64 * ((y >> 3 & tall) << wide | x >> 3 & wide)
        luma = tl.load(samples + block + 8 * (y & 7) + (x & 7)).to(tl.int32)

        rows = _neighbours(y, tall, tl.load(pack + LAST_ROW), mcu_row, 8)
        columns = _neighbours(x, wide, tl.load(pack + LAST_COLUMN), mcu, 1)
        bias = tl.where(wide & tall != 0, 8 - (x & 1), 4 + 4 * (x & wide | y & tall))
        blue = _upsampled(samples + colours, rows, columns, bias, mcu > colours)
        red = _upsampled(samples + colours + 64, rows, columns, bias, mcu > colours)
        packed = _clamp(luma + (91881 * red + 32768 >> 16), 0, 255)
        packed |= _clamp(luma + (32768 - 22554 * blue - 46802 * red >> 16), 0, 255) << 8
        packed |= _clamp(luma + (116130 * blue + 32768 >> 16), 0, 255) << 16
        tl.store(out + pixel, packed)
        first += tl.num_programs(0) * LANES


@triton.jit
def _axis(head: tl.tensor, turn: tl.constexpr, at: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The first sources and weights of output pixels `at`, and their axis's taps, last pixel and stride."""
    fields = head + turn * AXIS_WORDS
    taps, count = head + tl.load(fields + TAPS), tl.load(fields + COUNT)
    last, stride = tl.load(fields + EXTENT) - 1, tl.load(fields + STRIDE)
    return tl.load(taps + at), taps + size + at * count, count, last, stride


@triton.jit
def _level(total: tl.tensor) -> tl.tensor:
    return _clamp((total >> WEIGHT_BITS - 1) + 1 >> 1, 0, 255)


@triton.jit(do_not_specialize=["fill"])
def resize(
    space: tl.tensor, places: tl.tensor, out: tl.tensor, fill: tl.tensor, height: tl.tensor, width: tl.tensor,
    CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Both passes at once: each lane has an output pixel, and works out the first pass wherever it needs it."""
    place = places + tl.program_id(1) * PLACE_WORDS
    head, source = space + tl.load(place + FILTER), space + tl.load(place + PIXELS)
    pixel = tl.minimum(tl.program_id(0) * LANES + tl.arange(0, LANES), height * width - 1)
    y, x, rows_first = pixel // width, pixel % width, tl.load(head + ROWS_FIRST) != 0
    starts, weights, count, last, stride = _axis(
        head, 0, tl.where(rows_first, y, x), tl.where(rows_first, height, width)
    )
    lines, line_weights, line_count, last_line, pitch = _axis(
        head, 1, tl.where(rows_first, x, y), tl.where(rows_first, width, height)
    )
    red, green, blue = tl.zeros_like(pixel), tl.zeros_like(pixel), tl.zeros_like(pixel)
    for line in range(line_count):
        line_start = source + _clamp(lines + line, 0, last_line) * pitch
        line_red, line_green, line_blue = tl.zeros_like(pixel), tl.zeros_like(pixel), tl.zeros_like(pixel)
        for tap in range(count):
            packed, weight = tl.load(line_start + _clamp(starts + tap, 0, last) * stride), tl.load(weights + tap)
            line_red += (packed & 0xFF) * weight
            line_green += (packed >> 8 & 0xFF) * weight
            line_blue += (packed >> 16 & 0xFF) * weight
        line_weight = tl.load(line_weights + line)
        red += _level(line_red) * line_weight
        green += _level(line_green) * line_weight
        blue += _level(line_blue) * line_weight
    result = tl.where((starts | lines) < 0, fill, _level(red) | _level(green) << 8 | _level(blue) << 16)
    picture = out + tl.program_id(1).to(tl.int64) * CHANNELS * height * width
    for channel in tl.static_range(CHANNELS):
        at = pixel * CHANNELS + channel if CHANNELS_LAST else channel * height * width + pixel
        tl.store(picture + at, (result >> 8 * channel).to(tl.uint8))
