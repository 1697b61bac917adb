import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

import pytest

from tests.records import example, write_records

COMMANDS = ("inspect", "index", "verify", "pack", "preview", "bench", "fetch", "cache", "warm")


def run_and_list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "dali_torch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_slow():
    text, imported = run_and_list_imports("--help")
    assert all(command in text for command in COMMANDS)
    assert "typer" in imported
    assert not imported & {"torch", "numba", "numpy", "boto3"}


def test_index_does_not_import_torch(tmp_path):
    text, imported = run_and_list_imports("index", write_records(tmp_path / "a", [example(x=1)]))
    assert "1 record in 1 file" in text
    assert "numba" in imported
    assert not imported & {"torch", "boto3"}


def test_a_terminal_gets_a_progress_bar(tmp_path, cli):
    path = write_records(tmp_path / "a", [example(x=1)])
    assert "Indexing" not in cli("index", path)
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb", 0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        subprocess.run([sys.executable, "-m", "dali_torch", "index", path], stderr=terminal, check=True)
        terminal.write(b"end")
        shown = b""
        while not shown.endswith(b"end"):  # A terminal hands over its output in pieces.
            shown += screen.read(4096)
        assert b"Indexing" in shown


@pytest.mark.parametrize("command", ["inspect", "index", "verify", "preview", "bench"])
def test_a_missing_path_is_named_with_exit_code_2(command, tmp_path, cli):
    assert "absent" in cli(command, tmp_path / "absent", code=2)
    assert "absent" in cli(command, tmp_path / "absent", "--json", code=2)["error"]


@pytest.mark.parametrize("command", ["inspect", "index", "verify"])
def test_a_file_of_another_kind_is_explained_with_exit_code_1(command, tmp_path, cli):
    (tmp_path / "a").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in cli(command, tmp_path / "a", code=1)


def test_a_traceback_is_there_on_request(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("DALI_TORCH_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        cli("index", tmp_path / "absent")


def test_a_name_that_is_not_text_is_printed(tmp_path, cli):
    (tmp_path / os.fsdecode(b"\xff")).write_bytes(b"junk")
    assert "\\udcff" in cli("verify", tmp_path, code=1)
