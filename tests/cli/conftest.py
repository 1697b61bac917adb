import io
import json

import numpy as np
import PIL.Image
import pytest
from typer.testing import CliRunner

from dali_torch.cli.main import app


@pytest.fixture
def cli():
    """Runs a command, checks its exit code, and gives what it printed."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def picture(seed, file_format="JPEG"):
    content = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (96, 100 + seed, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(content, file_format)
    return content.getvalue()


@pytest.fixture
def photos(tmp_path):
    """Twelve pictures of three classes. The last is a PNG."""
    for number in range(12):
        path = tmp_path / "photos" / ("ant", "bee", "cat")[number // 4] / f"{number:02d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, "PNG" if number == 11 else "JPEG"))
    return tmp_path / "photos"
