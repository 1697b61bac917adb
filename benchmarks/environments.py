"""The peers' virtual environments, installed from PyPI under `.peers/` on first use."""

import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class UnavailableError(Exception):
    """A contender gave no measurement. The message goes in the table."""


@dataclass(frozen=True)
class Environment:
    name: str
    requirements: tuple[str, ...]
    borrows_torch: bool = False  # sees the main environment's packages, which saves several GB
    needs: str = ""  # Debian packages that pip cannot supply

    def python(self) -> Path:
        """The interpreter. A failed install is remembered, so that it costs time only once."""
        folder = ROOT / ".peers" / self.name
        log, done = folder / "install.log", folder / "installed"
        if not done.exists() and not log.exists():
            print(f"installing {' '.join(self.requirements)}", file=sys.stderr)
            if self._install(folder, log):
                done.touch()
        if not done.exists():
            needs = f" (it needs {self.needs})" if self.needs else ""
            raise UnavailableError(f"did not install{needs}: see {log.relative_to(ROOT)}, and delete it to try again")
        return folder / "bin" / "python"

    def _install(self, folder: Path, log: Path) -> bool:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if self.borrows_torch:
            packages = next(folder.glob("lib/python*/site-packages"))
            (packages / "main.pth").write_text("\n".join(site.getsitepackages()) + "\n")
        command = [folder / "bin" / "python", "-m", "pip", "install", *self.requirements]
        pip = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        log.write_bytes(pip.stdout)
        return pip.returncode == 0


TF = Environment("tf", ("tensorflow-cpu",))
DALI = Environment("dali", ("nvidia-dali-cuda130", "numpy"))
TURBOLOADER = Environment("turboloader", ("turboloader",), borrows_torch=True)
FFCV = Environment("ffcv", ("ffcv",), borrows_torch=True, needs="libopencv-dev and libturbojpeg0-dev")
SPDL = Environment("spdl", ("spdl",), borrows_torch=True, needs="ffmpeg")
