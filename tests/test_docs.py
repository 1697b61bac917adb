"""The examples in the docstrings and in the manual run, and the reference is made from the docstrings."""

import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

import dali_torch as dt
from docs import reference
from tests.cifar import trust, write_archive
from tests.clouds import serving
from tests.frameworks.conftest import forgetful as forgetful
from tests.joint.scenes import write_doc_examples
from tests.records import example, write_records
from tests.shards.data import write_parquet, write_tar
from tests.sources import jpeg
from tests.tfds.manual import write_manual_data

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
MANUAL = [name for name in PAGES if name not in ("CHANGELOG", "api", "architecture", "performance")]
PUBLIC = dict(reference.public())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder that the docstrings' examples assume."""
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


def test_the_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def run_command(line, monkeypatch):
    """`dali-torch ...` or `python examples/...`, in this process, which saves the imports."""
    program, *arguments = shlex.split(line)
    script = ROOT / {"dali-torch": "dali_torch/__main__.py", "python": arguments[0]}[program]
    monkeypatch.setattr(sys, "argv", [str(script), *arguments[program == "python" :]])
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        assert not ending.code


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The manual's toy data in the working folder. It is served as `gs://bucket` too, and CIFAR is a look-alike."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    run_command("python examples/toy_data.py", monkeypatch)
    trust(monkeypatch.setattr, write_archive("out/cifar", "CIFAR10"))
    with serving(tmp_path / "out/toy", monkeypatch):
        yield tmp_path / "out/toy"


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.s3] * (name == "s3")) for name in MANUAL])
def test_the_examples_of_a_page_run_and_print_what_it_shows(name, toy, request, monkeypatch, capsys):
    """The blocks of a page run in order, as one script. Other fences, such as `py` and `sh`, hold fragments.

    python: runs. A comment after `print(...)` is what that prints, and so is a `text` block right after the code.
    console: a command after `$`, and what it prints.
    yaml: is saved, if its first line is a comment with a file's name.
    In what is printed, `...` stands for any text.
    """
    text, script, checked = PAGES[name].read_text(), {"__name__": "__main__"}, 0
    if name == "s3":
        uploaded = request.getfixturevalue("bucket").upload(toy / "records", "records/")
        text = text.replace("s3://bucket/records/", uploaded)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text, re.DOTALL | re.MULTILINE)
    for language, code, output in blocks:
        first, *rest = code.splitlines()
        shown = []
        if language == "python":
            monkeypatch.setattr(sys, "argv", [name])
            exec(compile(code, name, "exec"), script)
            shown = re.findall(r"print\(.*\)  # (.*)", code) + output.splitlines()
        elif language == "console":
            run_command(first.removeprefix("$ "), monkeypatch)
            shown = rest
        elif language == "yaml" and first.endswith(".yaml"):
            Path(first.removeprefix("# ")).write_text(code)
        printed = capsys.readouterr().out
        lines = iter(printed.splitlines())
        for line in shown:
            pattern = re.escape(line.rstrip()).replace(re.escape("..."), ".*")
            assert any(re.fullmatch(pattern, each.rstrip()) for each in lines), f"{line!r} is not in:\n{printed}"
        checked += len(shown)
    assert checked, "Each page needs an example that runs, and shows what it prints."
