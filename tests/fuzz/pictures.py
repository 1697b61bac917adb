"""Seeded fuzzers for JPEG decoding, PNG, the table store's files and rendering. Any exception is a failure.

    NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.pictures COUNT [SEED [FUZZER ...]]

Each fuzzer returns how many inputs were accepted.
"""

import os
import random
import sys
import tempfile
import warnings
import zlib
from itertools import product
from pathlib import Path

import numpy as np

from dali_torch.cache.tables import TableStore
from dali_torch.formats.jpeg.header import HEIGHT, SCAN, SCANS, WIDTH, read_header
from dali_torch.formats.jpeg.seek import build_table
from dali_torch.formats.jpeg.tiles import pack
from dali_torch.images.render import render
from dali_torch.images.window import FLIP, Filter, Padding, Window
from tests.formats.pictures import (
    any_box,
    array,
    chunk,
    cropped,
    encode,
    inside,
    picture,
    pillow,
    png_file,
    png_parts,
    pngs_together,
    quick_png,
)
from tests.fuzz.records import mutate


def jpegs(count, seed):
    rng = random.Random(seed)
    samples = []
    for (mode, subsampling), optimize, blocks in product(
        [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)], *[(0, 1, 3)] * 2
    ):
        image = picture(rng.randint(1, 24), rng.randint(1, 72), rng.randrange(99), mode)
        scans = {"progressive": True} if optimize == 3 else {"restart_marker_blocks": blocks}
        options = {"subsampling": subsampling, "optimize": bool(optimize), **scans}
        data = encode(image, quality=rng.choice([5, 30, 90]), **options)
        samples.append((data, build_table(array(data), read_header(array(data)))))
    accepted = 0
    for _ in range(count):
        original, table = rng.choice(samples)
        encoded = original if rng.random() < 0.05 else mutate(rng, original)
        data = array(encoded + bytes(rng.choice([0, 0, 30_000])))  # Larger files take two symbols to a step.
        header = read_header(data)
        box = any_box(rng, int(header[HEIGHT]) or 1, int(header[WIDTH]) or 1)
        wrong = mutate(rng, table.tobytes()).ljust(table.nbytes, b"\xff")[: table.nbytes]
        cropped(data, header, array(wrong).view(np.uint64), box)
        pack(data, header, array(wrong).view(np.uint64), box, np.empty(rng.randrange(2000), np.int32))
        if not (header[SCAN] or header[SCANS]) or encoded == original:
            continue
        pixels = cropped(data, header, build_table(data, header), box)
        if pixels is None:
            continue
        try:
            whole = pillow(encoded)
        except OSError:  # Pillow stumbled over a segment that has no part in the pixels.
            continue
        assert np.array_equal(pixels, inside(whole, box)), (encoded, box)
        accepted += 1
    return accepted


def pngs(count, seed):
    rng = random.Random(seed)
    samples = [png_parts(rng, rng.randint(1, 5), rng.randint(1, 5), colour) for colour in (0, 2, 4, 6) * 10]
    extras = [
        b"gAMA\0\0\0\1",
        b"sRGB\0",
        b"pHYs" + bytes(9),
        b"tEXtTitle\0x",
        b"tEXtinterlace\x001",
        b"cHRM" + bytes(32),
    ]
    accepted, good = 0, png_file(samples[1][0], chunk(b"IDAT", zlib.compress(samples[1][1])))
    for _ in range(count):
        # One layer is mutated, and those around it get right checksums.
        (header, lines), extra, layer = rng.choice(samples), rng.choice(extras), rng.randrange(8)
        header = mutate(rng, header) if layer == 0 else header
        stream = zlib.compress(mutate(rng, lines) if layer == 1 else lines, 1)
        stream = mutate(rng, stream) if layer == 2 else stream
        extra = mutate(rng, extra) if layer == 3 else extra
        split = rng.randint(0, len(stream))
        chunks = [chunk(b"IDAT", stream[:split]), chunk(b"IDAT", stream[split:])]
        chunks.insert(rng.randrange(3), chunk(extra[:4], extra[4:]))
        data = mutate(rng, png_file(header, *chunks)) if layer > 3 else png_file(header, *chunks)
        mode = rng.choice(["RGB", "L"])
        if (pixels := quick_png(data, mode)) is not None:
            assert np.array_equal(pixels, pillow(data, mode)), data
            accepted += 1
        files = rng.choice([[data], [good, data], [data, good]])
        for file, pixels in zip(files, pngs_together(files, mode) or (), strict=False):
            assert np.array_equal(pixels, pillow(file, mode)), data
    return accepted


def table_files(count, seed):
    rng = random.Random(seed)
    values = {rng.randbytes(16): rng.randbytes(8 * rng.randrange(6)) for _ in range(6)}
    keys, accepted = list(values), 0
    with tempfile.TemporaryDirectory() as folder:
        store = TableStore(Path(folder), 1 << 15, buckets=2)
        for key, value in values.items():
            store.put(key, value)
        files = [(os.open(path, os.O_WRONLY), path.read_bytes()) for path in sorted(Path(folder).iterdir())]
        for _ in range(count):
            descriptor, sound = rng.choice(files)
            os.ftruncate(descriptor, os.pwrite(descriptor, mutate(rng, sound), 0))
            key = rng.choice(keys)
            found = store.get(key)
            assert found in (None, values[key]), key
            accepted += found is not None
            os.pwrite(descriptor, sound, 0)
        for descriptor, _ in files:
            os.close(descriptor)
    return accepted


def windows(count, seed):
    """Any window stays inside its source, even a region that does not hold the window's box."""
    rng = random.Random(seed)

    def pair(low, high):
        return np.array([rng.randint(low, high), rng.randint(low, high)])

    for _ in range(count):
        size = pair(1, rng.choice([3, 12, 40]))
        window = Window.whole(size[None])
        box = any_box(rng, *size.tolist())
        window.crop(box[:2], box[2:] - box[:2])
        if rng.random() < 0.7:
            window.resize(pair(1, 12), Filter(rng.randrange(3)), as_pillow=True)
        if rng.random() < 0.5:
            window.pad(pair(0, 5), pair(0, 5), Padding(rng.randrange(4)))
            box = any_box(rng, *window.sizes[0].tolist())
            window.crop(box[:2], box[2:] - box[:2])
        window.fields[0, :, FLIP] = pair(0, 1)
        top, left, bottom, right = any_box(rng, *size.tolist()).tolist() if rng.random() < 0.5 else (0, 0, *size)
        layout = np.array([top, left, bottom - top, right - left, rng.choice([1, 3, 4])])
        source = np.full(layout[2:].prod() + rng.choice([0, 0, 1, 16, 64]), 7, np.uint8)
        assert len(render(source, layout, window.fields[0], 0)) == window.sizes.prod()
    return count


FUZZERS = (jpegs, pngs, table_files, windows)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, seed = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for fuzzer in [globals()[name] for name in sys.argv[3:]] or FUZZERS:
        print(f"{fuzzer.__name__}: {count} inputs, {fuzzer(count, seed)} accepted", flush=True)
