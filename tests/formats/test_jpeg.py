import random
import tarfile
from itertools import product

import numpy as np
import PIL.Image
import pytest
import simplejpeg

from dali_torch.formats.jpeg.header import HEIGHT, MCU_WIDTH, RESTART, SCAN, WIDTH, read_header
from dali_torch.formats.jpeg.seek import build_table
from tests.formats.pictures import any_box, array, cropped, encode, inside, picture, pillow


def check_crops(encoded, rng, boxes=5):
    """Every box has the pixels of Pillow's full decode."""
    data, whole = array(encoded), pillow(encoded)
    header, (height, width, _) = read_header(data), whole.shape
    if width <= 4 and header[MCU_WIDTH] == 16:
        assert not header[SCAN]
        return
    table = build_table(data, header)
    corners = [[0, 0, 1, 1], [height - 1, width - 1, height, width], [0, 0, height, width]]
    for box in [*np.array(corners), *(any_box(rng, height, width) for _ in range(boxes))]:
        assert np.array_equal(cropped(data, header, table, box), inside(whole, box)), (whole.shape, box)


def any_picture(rng, mode="RGB"):
    height, width = (rng.randint(1, rng.choice([4, 20, 70, 200])) for _ in range(2))
    return picture(height, width, rng.randrange(1000), mode)


@pytest.mark.parametrize(
    "scans",
    [{}, {"progressive": True}, {"restart_marker_rows": 1}, *({"restart_marker_blocks": n} for n in (1, 3, 7, 17))],
)
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("layout", ["grey", "4:4:4", "4:2:2", "4:2:0"])
def test_a_crop_is_bit_identical_to_a_full_decode(layout, optimize, scans, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 1 << 20)  # Optimising needs room for the whole file.
    rng = random.Random(repr((layout, optimize, scans)))
    options = {"optimize": optimize, **scans} | ({} if layout == "grey" else {"subsampling": layout})
    for _ in range(20):
        image = any_picture(rng, "L" if layout == "grey" else "RGB")
        encoded = encode(image, quality=rng.choice([1, 20, 75, 95, 100]), **options)
        assert bool(read_header(array(encoded))[RESTART]) == ("restart" in repr(scans))
        check_crops(encoded, rng)


def test_colour_that_is_halved_down_the_picture_alone():
    rng = random.Random(0)
    for _ in range(40):
        check_crops(simplejpeg.encode_jpeg(np.array(any_picture(rng)), colorsubsampling="440"), rng)


def test_the_smallest_pictures():
    for height, width in np.ndindex(6, 19):
        check_crops(encode(picture(height + 1, width + 1)), random.Random(0))


def test_the_hardest_edges_and_steps_of_sixteen_bits():
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 2, (64, 64, 3), np.uint8) * 255)
    for options in ({"quality": 100}, {"quality": 1}, {"qtables": [[300] * 64] * 2}):
        check_crops(encode(noise, subsampling=0, **options), random.Random(0))
    check_crops(encode(noise.resize((32, 32)), subsampling=0, quality=100, progressive=True), random.Random(0))


def test_a_scan_in_which_a_wrong_start_never_falls_into_step():
    """In a flat picture every MCU has the same few bits."""
    for mode, size in product(("RGB", "L"), ((333, 217), (64, 900))):
        check_crops(encode(PIL.Image.new(mode, size, "grey")), random.Random(0))


def test_coefficients_that_no_picture_has_are_left_to_libjpeg():
    sound = encode(picture(40, 70), quality=100)
    steps = sound.index(b"\xff\xdb") + 5
    data = array(sound[:steps] + b"\xff" * 64 + sound[steps + 64 :])
    header = read_header(data)
    assert len(table := build_table(data, header)) and cropped(data, header, table, np.array([0, 0, 40, 70])) is None


def test_the_public_imagenet_sample(public_data):
    rng, baseline = random.Random(0), []
    with tarfile.open(public_data / "imagenet-sample.tar") as archive:
        files = [archive.extractfile(member).read() for member in archive if member.isfile()]
    for encoded in files:
        if read_header(array(encoded))[SCAN]:
            check_crops(encoded, rng, boxes=2)
            baseline.append(encoded)
    for encoded in files[:20]:
        check_crops(encode(PIL.Image.fromarray(pillow(encoded)), quality=90, progressive=True), rng, boxes=2)
    assert len(baseline) > 0.9 * len(files)


SOUND, PROGRESSIVE = encode(picture(40, 70)), encode(picture(40, 70), progressive=True)
UNFIT = {
    "progressive, with restart markers": encode(picture(40, 70), progressive=True, restart_marker_rows=1),
    "progressive, without its last scan": PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xda")] + b"\xff\xd9",
    "progressive, cut short": PROGRESSIVE[:-20],
    "CMYK": encode(picture(40, 70, mode="CMYK")),
    "stored as RGB": encode(picture(40, 70), keep_rgb=True),
    "grey, with factors that do not exist": encode(picture(40, 70, mode="L")).replace(b"\1\1\x11\0", b"\1\1\x57\0"),
    "4:1:1": simplejpeg.encode_jpeg(np.array(picture(40, 70)), colorsubsampling="411"),
    "no quantisation table": SOUND.replace(b"\xff\xdb", b"\xff\xfe"),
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
    assert len(table) == 0 and cropped(data, header, table, np.array([0, 0, 8, 8])) is None


@pytest.mark.parametrize("box", [(-1, 0, 8, 8), (0, 0, 41, 8), (0, 0, 8, 71), (5, 5, 5, 9), (9, 9, 5, 5)])
def test_a_box_outside_the_picture_is_refused(box):
    data = array(SOUND)
    header = read_header(data)
    assert cropped(data, header, build_table(data, header), np.array(box)) is None
