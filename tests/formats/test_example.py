import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dali_torch.batch.features import Blob, Bytes, Float32, Int64, Items, Raw, Record
from dali_torch.errors import BadRow
from dali_torch.formats.contents import Malformed, read_contents
from dali_torch.formats.example import kernels as example_kernels
from dali_torch.formats.example.parser import Parser
from tests.formats.oracle import expected, rows
from tests.formats.wire import KEY, ODD_FORMS, UNKNOWN, entry, field, ints, message
from tests.records import example, pack, sequence_example

NO_INTS, NO_FLOATS = np.array([], np.int64), np.array([], np.float32)
VALUES = {
    Int64: st.integers(0, 63).flatmap(lambda bits: st.integers(-(2**bits), 2**bits - 1)),
    Float32: st.floats(width=32, allow_nan=False),
    Bytes: st.binary(max_size=200),
}


def parse(features, *payloads):
    return Parser(features).parse(*pack(payloads))


def read(feature, *payloads):
    return rows(parse([feature], *payloads)[0])


@given(st.data())
def test_agrees_with_protobuf(data):
    features, strategies = [], {}
    for key in data.draw(st.lists(st.text("ab/é", max_size=20), min_size=1, max_size=5, unique=True)):
        kind, length = data.draw(st.sampled_from(list(VALUES))), data.draw(st.sampled_from([1, 3, None]))
        features.append(kind(key, () if length == 1 else (length,), sequence=data.draw(st.booleans())))
        values = st.lists(VALUES[kind], min_size=length or 0, max_size=length or 5).map(lambda found: found or None)
        strategies[key] = st.lists(values, max_size=3) if features[-1].sequence else values
    payloads = []
    for record in data.draw(st.lists(st.fixed_dictionaries(strategies), max_size=4)):
        # Messages of one key each merge when concatenated, which gives every record an order of its own.
        parts = [
            sequence_example(**{f.key: record[f.key]}) if f.sequence else example(**{f.key: record[f.key]})
            for f in features
        ]
        payloads.append(b"".join(data.draw(st.permutations([*parts, example(unwanted=1)]))))
    for feature, column in zip(features, parse(features, *payloads), strict=True):
        assert rows(column) == [expected(payload, feature) for payload in payloads]


@pytest.mark.parametrize("payload, values", ODD_FORMS.values(), ids=ODD_FORMS)
def test_odd_wire_forms(payload, values):
    stored = read_contents(payload).features
    for kind, key in [(Int64, "i"), (Float32, "f"), (Bytes, "b")]:
        want = values.get(key, [])
        assert expected(payload, kind(key, (None,))) == want
        assert read(kind(key, (None,)), payload, payload) == [want, want]
        assert (stored[key].count if key in stored else 0) == len(want)
        if want:
            assert read(kind(key, (len(want),)), payload, payload) == [want, want]


def test_unknown_fields_inside_an_entry_are_skipped():
    assert read(Int64("i"), message(field(1, UNKNOWN, KEY, UNKNOWN, field(2, ints(4)), UNKNOWN))) == [4]


def test_feature_lists_merge_within_an_entry():
    payload = field(2, entry(b"i", field(1, ints(1)) + UNKNOWN, field(1, ints(2)) + field(1, ints(3))))
    feature = Int64("i", sequence=True)
    assert read(feature, payload) == [expected(payload, feature)] == [[1, 2, 3]]


def test_ints_of_every_width_at_the_end_of_the_buffer():
    parser = Parser([Int64("i")])
    for value in [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)] + [
        2**63 - 1,
        -(2**63),
    ]:
        assert parser.parse(*pack([example(i=value)]))[0].item() == value


def test_a_thousand_similar_keys_in_changing_order():
    rng, keys = random.Random(0), [f"features/{number}/embedding".encode() for number in range(1000)]
    values = np.arange(40 * 1000).reshape(40, 1000).tolist()
    payloads = [
        message(*rng.sample([entry(k, ints(v)) for k, v in zip(keys, row, strict=True)], 1000)) for row in values
    ]
    assert torch.stack(parse([Int64(key.decode()) for key in keys], *payloads), 1).tolist() == values


@pytest.mark.parametrize("kind", [Int64, Float32])
def test_single_numbers_in_usual_and_odd_forms_share_a_column(kind):
    rng, key = random.Random(0), "i" if kind is Int64 else "f"
    forms = [form for form, values in ODD_FORMS.values() if len(values.get(key, ())) <= 1]
    usual = [example(i=rng.getrandbits(bits) - 2, f=rng.random()) for bits in range(1, 63)]
    payloads = rng.choices(forms + usual, k=300)
    values = [expected(payload, kind(key, (None,))) or [-5] for payload in payloads]
    assert read(kind(key, default=-5), *payloads) == [value for (value,) in values]


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 16, 17, 110, 116, 117, 127, 128, 300])
def test_keys_of_every_length(size):
    key = "k" * size
    assert read(Int64(key), example(**{key: 3, key + "k": 4, key[:-1] + "x": 5})) == [3]


def test_keys_that_differ_only_in_length():
    keys = ["", "\0", "a", "a\0", "a" * 8, "a" * 8 + "\0", "a" * 9]
    columns = parse([Int64(key) for key in keys], example(**{key: n for n, key in enumerate(keys)}))
    assert [column.item() for column in columns] == list(range(len(keys)))


def test_large_records():
    rng = np.random.default_rng(0)
    values = {"i": rng.integers(0, 2**20, 300_000), "f": rng.random(500_000, np.float32), "b": rng.bytes(3_000_000)}
    i, f, b = parse([Int64("i", (None,)), Float32("f", (500_000,)), Bytes("b")], example(**values))
    assert np.array_equal(i.values, values["i"]) and np.array_equal(f[0], values["f"]) and b == [values["b"]]


def test_large_strings_that_the_caller_keeps_stay_whole_and_the_others_are_freed():
    parser, kept = Parser([Bytes("b")]), {}
    parser.parse(*pack([example(b=b"compiled")]))
    tracemalloc.start()
    for number in range(40):
        ((string,),) = parser.parse(*pack([example(b=bytes([number]) * 300_000)]))
        if number in (37, 38):
            kept[number] = string
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept == {number: bytes([number]) * 300_000 for number in (37, 38)}
    assert held < 6 * 300_000


def test_rows_come_in_the_order_given_and_are_contiguous():
    buffer, starts, sizes = pack([example(i=n, j=-n, f=[n, 0.5] * 3, r=[n] * (n % 3) or None) for n in range(101)])
    order = np.random.default_rng(0).permutation(101)
    parser = Parser([Int64("i"), Int64("r", (None,)), Float32("f", (3, 2)), Int64("j")])
    i, r, f, j = parser.parse(buffer, starts[order], sizes[order])
    assert i.tolist() == (-j).tolist() == f[:, 2, 0].tolist() == order.tolist()
    assert rows(r) == [[n] * (n % 3) for n in order]
    assert (i.dtype, f.dtype, f.shape) == (torch.int64, torch.float32, (101, 3, 2))
    assert all(tensor.is_contiguous() for tensor in (i, f, j, *r))


def test_defaults_fill_absent_keys_and_features_with_no_kind():
    payloads = example(), example(i=None, f=None, b=None), example(i=5, f=[1.0, 2.0], b=[b"x", b""])
    assert read(Int64("i", default=-1, offset=-1), *payloads) == [-1, -1, 4]
    assert read(Float32("f", (2,), 0.5), *payloads) == [[0.5, 0.5], [0.5, 0.5], [1, 2]]
    assert read(Bytes("b", (2,), ["p", b"q\0"]), *payloads) == [[b"p", b"q\0"], [b"p", b"q\0"], [b"x", b""]]
    assert read(Bytes("c", default=b""), *payloads) == [b""] * 3


def test_variable_lengths():
    payloads = example(f=[1.0, 2.0, 3.0, 4.0], b=list("wxyz")), example(f=NO_FLOATS), example(f=None), example()
    assert read(Float32("f", (None,)), *payloads) == [[1, 2, 3, 4], [], [], []]
    assert read(Float32("f", (None, 2)), *payloads) == [[[1, 2], [3, 4]], [], [], []]
    assert read(Bytes("b", (None, 2)), *payloads) == [[[b"w", b"x"], [b"y", b"z"]], [], [], []]


def test_sequences():
    payloads = sequence_example({"s": 9}, s=[[1, 2], None]), sequence_example({"s": 8}, s=[]), example(s=7)
    assert read(Int64("s"), *payloads) == [9, 8, 7]
    assert read(Int64("s", (2,), 0, sequence=True), *payloads) == [[[1, 2], [0, 0]], [], []]
    assert read(Int64("s", (None,), offset=1, sequence=True), *payloads) == [[[2, 3], []], [], []]


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
def test_raw(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(dtype)
    whole, halves = (
        tensor.view(torch.uint8).numpy().tobytes(),
        [row.tobytes() for row in tensor.view(torch.uint8).numpy()],
    )
    fixed, ragged = parse([Raw("r", dtype, (2, 3)), Raw("r", dtype, (None, 3))], example(r=whole), example(r=halves))
    assert fixed.dtype == dtype and torch.equal(fixed, torch.stack([tensor, tensor]))
    assert torch.equal(ragged.to_padded(), fixed)


def test_images_are_views_and_all_else_is_copied():
    buffer, starts, sizes = pack([payload := example(p=b"picture")])
    columns = Parser([Blob("p"), Record(), Blob("p"), Bytes("p"), Raw("p", "uint8", (7,))]).parse(buffer, starts, sizes)
    assert all(type(column) is Items for column in columns[:4])
    assert columns[0][0].tobytes() == columns[2][0].tobytes() == b"picture"
    buffer[:] = 0
    assert not columns[0][0].any()
    assert (columns[1], columns[3], bytes(columns[4][0].tolist())) == ([payload], [b"picture"], b"picture")


def test_record_needs_no_example():
    assert read(Record(), b"\xff", b"") == [b"\xff", b""]


@pytest.mark.parametrize(
    "feature, good, bad, cause",
    [
        (
            Blob("image/encoded"),
            {"image/encoded": b""},
            {"img_raw": b"", "y": 1},
            r"keys present are \['img_raw', 'y'\]",
        ),
        (Int64("lable"), {"lable": 1}, {"label": 1}, "Did you mean 'label'"),
        (Int64("a"), {"a": 1}, {"a": None}, "has no value.*default="),
        (Int64("a", default=0), {}, {"a": NO_INTS}, r"holds 0 integers.*shape=\(None,\)"),
        (Int64("a", default=0), {}, {"a": 1.0}, r"holds 1 float.*Write dt.Float32\('a'\)"),
        (Int64("a", (None,)), {}, {"a": NO_FLOATS}, "Write dt.Float32"),
        (Bytes("a"), {"a": "x"}, {"a": list("xyz")}, r"holds 3 strings.*Write dt.Bytes\('a', shape=\(3,\)\)"),
        (Blob("a"), {"a": "x"}, {"a": list("xy")}, "holds 2 strings, but an Image is one"),
        (Int64("a", (2,)), {"a": [1, 2]}, {"a": list(range(500))}, "holds 500 integers"),
        (Float32("a", (None, 4)), {}, {"a": [1.0] * 6}, "holds 6 floats.*a multiple of 4"),
        (Raw("a", "int32", (2,)), {"a": bytes(8)}, {"a": bytes(7)}, "holds 7 bytes.*needs 8"),
    ],
)
def test_a_bad_record_says_what_to_write(feature, good, bad, cause):
    with pytest.raises(BadRow, match=cause.replace("'", r"\\?'")) as caught:
        parse(
            [Float32("other", (None,)), feature, Int64("more", default=0)],
            *[example(**good)] * 40,
            example(**bad),
            example(**good),
        )
    assert caught.value.row == 40


@pytest.mark.parametrize(
    "bad, cause",
    [
        (sequence_example(s=[[1, 2], 3]), "step 0 of 's' holds 2 integers"),
        (sequence_example(s=[1, None]), "step 1 of 's' has no value"),
        (sequence_example(t=[1]), "no feature 's'"),
        (example(s=1), "without sequence=True"),
    ],
)
def test_a_bad_sequence_names_its_row(bad, cause):
    with pytest.raises(BadRow) as caught:
        read(Int64("s", sequence=True), sequence_example(s=[1, 2, 3]), sequence_example(s=[]), bad)
    assert caught.value.row == 2 and cause in caught.value.cause


def test_a_list_read_as_a_plain_feature():
    with pytest.raises(BadRow, match="with sequence=True"):
        read(Int64("s"), sequence_example(s=[1]))


@pytest.mark.parametrize(
    "payload",
    [
        b"just some text",
        b"\0\0",
        b"\x0a" + b"\xff" * 9 + b"\x01",
        b"\x4b",
        b"\x4c",
        message(entry(b"i", field(3, field(1, b"\x80")))),
        message(entry(b"f", field(2, field(1, b"12345")))),
        *(example(i=[1, 300])[:size] for size in range(1, 16)),
    ],
)
def test_malformed_payloads_suggest_record(payload):
    with pytest.raises(BadRow, match=r"dt.Record\(\)") as caught:
        parse([Int64("i", (None,)), Float32("f", (None,))], b"", payload, example(i=1))
    assert caught.value.row == 1
    with pytest.raises(Malformed):
        read_contents(payload)


def test_another_protobuf_suggests_record():
    with pytest.raises(BadRow, match=r"dt.Record\(\)"):
        read(Int64("i"), UNKNOWN)


def test_a_pickled_parser_serves_several_threads_with_one_compiled_kernel():
    parser = Parser([Int64("i"), Int64("s", (None,), sequence=True), Blob("p")])
    parser = pickle.loads(pickle.dumps(parser))

    def work(n):
        i, s, _ = parser.parse(*pack([sequence_example({"i": n, "p": b""}, s=[[n]])] * 2000))
        return i.unique().item(), s.values.values.unique().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [(n, n) for n in range(20)]
    assert len(example_kernels.decode.signatures) == 1
