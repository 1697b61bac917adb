"""The first example on each framework's page, as it is printed there."""

import re
import runpy
import sys

import pytest

from tests.frameworks.launch import ROOT


@pytest.mark.parametrize(
    ("page", "ending"),
    [
        ("lightning", "after 4 steps"),
        ("accelerate", "on 21 pictures"),
        ("transformers", "on 21 pictures"),
        ("timm", "on 21 pictures"),
    ],
)
def test_example(page, ending, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["synthetic.py", "out/data", "--train=64", "--validation=21"])
    runpy.run_path(str(ROOT / "examples/synthetic.py"), run_name="__main__")
    code = re.search(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[1]
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
    assert re.search(rf"accuracy [01]\.\d\d {ending}", capsys.readouterr().out)
