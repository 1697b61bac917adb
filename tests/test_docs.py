"""The examples in the docstrings and in the guide run, and the reference is made from them."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

import dali_torch as dt
from docs import reference
from tests.cifar import write_archive
from tests.joint.scenes import write_doc_examples
from tests.records import example, write_records
from tests.shards.data import write_parquet, write_tar
from tests.sources import jpeg, labels
from tests.tfds.manual import write_manual_data

DOCS = Path(__file__).parents[1] / "docs"
PUBLIC = dict(reference.public())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder that the examples assume."""
    monkeypatch.chdir(tmp_path)
    raw = [np.array([n, n + 1], "<i2").tobytes() for n in range(12)]
    values = ({"image": jpeg(n), "label": n, "weight": n / 2, "name": f"n{n}", "raw": raw[n]} for n in range(12))
    write_records("train.tfrecord", (example(**each, tokens=[n] * (n % 3 + 1)) for n, each in enumerate(values)))
    for number in range(12):
        (kind := Path("pictures", ("cat", "dog")[number // 6])).mkdir(parents=True, exist_ok=True)
        (kind / f"{number % 6}.jpg").write_bytes(jpeg(number))
    write_manual_data()
    write_doc_examples()
    write_tar("train-0.tar", range(6))
    write_tar("train-1.tar", range(6, 12))
    write_parquet("train.parquet", range(12))
    for name in ("CIFAR10", "CIFAR100"):
        write_archive("cifar", name)


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_explains_its_arguments_and_has_an_example_that_runs(name):
    text = PUBLIC[name].__doc__
    arguments = [] if name == "LastBatchPolicy" else reference.parameters(PUBLIC[name])
    hidden = [each.name for each in arguments if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert hidden == (["overrides"] if name == "config.build_loader" else [])  # Those are DataLoader's.
    assert {each.name for each in arguments} <= set(re.findall(r"(\w+)[,:]", text.partition("Args:")[2]))
    test = doctest.DocTestParser().get_doctest(text, {"dt": dt, "torch": torch, "T": T, "v2": v2}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed


def test_the_reference_is_whole_and_up_to_date():
    assert set(dt.__all__) <= set(PUBLIC)
    assert reference.PAGE.read_text() == reference.page(), "Run: python -m docs.reference"


@pytest.mark.usefixtures("folder")
def test_the_examples_of_ones_own_code(capsys):
    text, script = (DOCS / "your-code.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, script)
        assert script.pop("images").shape == (4, 3, 224, 224)
    assert torch.cuda.is_available() or re.search(r"```text\n(.*?)```", text, re.DOTALL)[1] in capsys.readouterr().out


def test_the_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_guides_source_reads_lmdb(tmp_path, monkeypatch, capsys):
    lmdb = pytest.importorskip("lmdb")
    monkeypatch.chdir(tmp_path)
    with lmdb.open("pictures.lmdb") as database, database.begin(write=True) as transaction:
        for number in range(300):
            transaction.put(b"image-%d" % number, jpeg(number))
            transaction.put(b"label-%d" % number, b"%d" % number)
    script = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "add-a-source.md").read_text(), re.DOTALL)[1], script)
    assert capsys.readouterr().out.startswith("torch.Size([256, 3, 224, 224]) torch.Size([256])\ntorch.Size([44, 3")
    assert sorted(labels(script["loader"])) == list(range(300))
