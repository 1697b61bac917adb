"""The example that each page starts with runs."""

import re
from pathlib import Path

import pytest

from tests.shards.data import write_parquet, write_tar


@pytest.mark.parametrize(
    ("page", "shape"), [("webdataset", "12, 3, 224, 224"), ("parquet", "9, 3, 224, 224"), ("clouds", "12")]
)
def test_the_first_example(cloud, monkeypatch, capsys, page, shape):
    monkeypatch.chdir(cloud.folder)
    write_tar("train-0.tar", range(6))
    write_tar("train-1.tar", range(6, 12))
    write_parquet("train.parquet", range(9))
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert capsys.readouterr().out == f"torch.Size([{shape}])\n"
