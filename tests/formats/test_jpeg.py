import random
import tarfile

import numpy as np
import PIL.Image
import pytest
import simplejpeg

from dali_torch.formats.jpeg.cut import cut
from dali_torch.formats.jpeg.header import HEIGHT, RESTART, SCAN, WIDTH, read_header
from dali_torch.formats.jpeg.seek import build_table
from tests.formats.pictures import any_box, array, encode, inside, picture, pillow, turbo


def check_cuts(encoded, rng, boxes=5):
    """Every box is cut, to little more than its size, and has the pixels of Pillow's full decode."""
    data, whole = array(encoded), pillow(encoded)
    header, (height, width, _) = read_header(data), whole.shape
    table = build_table(data, header)
    corners = [[0, 0, 1, 1], [height - 1, width - 1, height, width], [0, 0, height, width]]
    for box in [*np.array(corners), *(any_box(rng, height, width) for _ in range(boxes))]:
        part, top, left = cut(data, header, table, box)
        assert len(part), (whole.shape, box)
        pixels = turbo(part)
        assert np.array_equal(inside(pixels, box, top, left), inside(whole, box)), (whole.shape, box)
        assert (pixels.shape[:2] - (box[2:] - box[:2]) < 72).all()


def any_picture(rng, mode="RGB"):
    height, width = (rng.randint(1, rng.choice([4, 20, 70, 200])) for _ in range(2))
    return picture(height, width, rng.randrange(1000), mode)


@pytest.mark.parametrize(
    "restart", [{}, {"restart_marker_rows": 1}, *({"restart_marker_blocks": n} for n in (1, 3, 7))]
)
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("layout", ["grey", "4:4:4", "4:2:2", "4:2:0"])
def test_a_cut_is_bit_identical_to_a_full_decode(layout, optimize, restart, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 1 << 20)  # Optimising needs room for the whole file.
    rng = random.Random(repr((layout, optimize, restart)))
    options = {"optimize": optimize, **restart} | ({} if layout == "grey" else {"subsampling": layout})
    for _ in range(20):
        image = any_picture(rng, "L" if layout == "grey" else "RGB")
        encoded = encode(image, quality=rng.choice([1, 20, 75, 95, 100]), **options)
        assert bool(read_header(array(encoded))[RESTART]) == bool(restart)
        check_cuts(encoded, rng)


@pytest.mark.parametrize("subsampling", ["440", "411"])
def test_rare_subsamplings(subsampling):
    rng = random.Random(0)
    for _ in range(40):
        check_cuts(simplejpeg.encode_jpeg(np.array(any_picture(rng)), colorsubsampling=subsampling), rng)


def test_the_smallest_pictures():
    for height, width in np.ndindex(6, 19):
        check_cuts(encode(picture(height + 1, width + 1)), random.Random(0))


def test_a_picture_stored_as_rgb():
    check_cuts(encode(picture(50, 90), keep_rgb=True), random.Random(0))


def test_a_cut_may_need_a_dc_code_that_optimised_tables_lack():
    ramp = PIL.Image.fromarray(np.tile(np.arange(128, 256, dtype=np.uint8).repeat(2), (8, 1)))
    check_cuts(encode(ramp, optimize=True, quality=100), random.Random(0), boxes=30)


def test_the_public_imagenet_sample(public_data):
    rng, baseline = random.Random(0), []
    with tarfile.open(public_data / "imagenet-sample.tar") as archive:
        files = [archive.extractfile(member).read() for member in archive if member.isfile()]
    for encoded in files:
        if read_header(array(encoded))[SCAN]:
            check_cuts(encoded, rng, boxes=2)
            baseline.append(encoded)
    assert len(baseline) > 0.9 * len(files)


SOUND = encode(picture(40, 70))
UNFIT = {
    "progressive": encode(picture(40, 70), progressive=True),
    "CMYK": encode(picture(40, 70, mode="CMYK")),
    "cut short": SOUND[:-100],
    "bytes missing": SOUND[:-100] + SOUND[-2:],
    "bytes to spare": SOUND[:-2] + bytes(50) + SOUND[-2:],
}


@pytest.mark.parametrize("name", UNFIT)
def test_an_unfit_picture_has_a_size_but_no_table(name):
    data = array(UNFIT[name])
    header = read_header(data)
    assert (header[HEIGHT], header[WIDTH]) == (40, 70)
    table = build_table(data, header)
    assert len(table) == len(cut(data, header, table, np.array([0, 0, 8, 8]))[0]) == 0


@pytest.mark.parametrize("box", [(-1, 0, 8, 8), (0, 0, 41, 8), (0, 0, 8, 71), (5, 5, 5, 9), (9, 9, 5, 5)])
def test_a_box_outside_the_picture_is_not_cut(box):
    data = array(SOUND)
    header = read_header(data)
    assert len(cut(data, header, build_table(data, header), np.array(box))[0]) == 0
