"""The commands and their options. Each imports its work when it runs, so that --help is quick."""

import json
import os
import sys
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dali_torch.cli.console import BAD_DATA, MISUSE, Result
from dali_torch.errors import DataError

app = typer.Typer(
    help="Look at, index, check and pack data for dali_torch. Paths may be local, s3://, gs://, az://, hf:// or https://.",
    epilog="Exit codes: 0 for success, 1 for bad or unreadable data, 2 for a mistake in the command or the config.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Paths = Annotated[list[str], Argument(metavar="PATH...", help="Files, folders, globs, braces or name@N.")]
Split = Annotated[str | None, Option(help="The split of a folder of TFDS or of the Hugging Face hub.")]
Name = Annotated[str | None, Option(help="The config of a dataset of the Hugging Face hub.")]
IndexPath = Annotated[str | None, Option(help="The indexes, if they are not beside the data.")]
Keys = Annotated[list[str] | None, Option("--image", metavar="KEY", help="A feature of pictures. By default, found.")]
ConfigPath = Annotated[str, Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as settings.root=/data.")]
Section = Annotated[str | None, Option("--data", metavar="NAME", help="The section of data. By default, the first.")]
Seed = Annotated[int, Option(min=0, help="Another seed gives another order.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


class Cifar(str, Enum):
    cifar10 = "cifar10"
    cifar100 = "cifar100"


@app.command()
def inspect(
    paths: Paths, index_path: IndexPath = None, split: Split = None, name: Name = None, as_json: Json = False
) -> None:
    """Show counts, sizes, features and a features= to paste."""
    _run("inspect", as_json, paths, index_path, split, name)


@app.command()
def index(
    paths: Paths,
    out: Annotated[str | None, Option("--out", "-o", metavar="FOLDER", help="Write here, not beside the data.")] = None,
    seek: Annotated[bool, Option("--seek", help="Also put the JPEGs' seek tables in the cache.")] = False,
    keys: Keys = None,
    split: Split = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Write FILE.idx for each file, as tfrecord2idx or wds2idx does."""
    _run("index", as_json, paths, out, seek, keys, split, name)


@app.command()
def verify(
    paths: Paths,
    index_path: IndexPath = None,
    keys: Keys = None,
    split: Split = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List every bad record, picture and index."""
    _run("verify", as_json, paths, index_path, keys, split, name)


@app.command()
def pack(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Has a subfolder of pictures for each class.")],
    out: Annotated[str, Argument(metavar="OUT", help="The folder for the shards.")],
    name: Annotated[str, Option(help="How the shards' names begin.")] = "data",
    shards: Annotated[int | None, Option(min=1, help="How many. By default, one for each 128 MiB.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write an image folder as shuffled, indexed shards."""
    _run("pack", as_json, folder, out, name, shards, seed)


@app.command()
def preview(
    config: ConfigPath,
    overrides: Overrides = None,
    section: Section = None,
    out: Annotated[str, Option("--out", "-o", metavar="FILE", help="The picture to write.")] = "preview.png",
    count: Annotated[int, Option(min=1, max=1024, help="How many samples.")] = 16,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Save a labelled grid of augmented samples."""
    _run("preview", as_json, config, overrides or [], section, out, count, seed)


@app.command()
def bench(
    config: ConfigPath,
    overrides: Overrides = None,
    section: Section = None,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 10,
    as_json: Json = False,
) -> None:
    """Measure a loader, and say what to change."""
    _run("bench", as_json, config, overrides or [], section, seconds)


@app.command()
def fetch(
    name: Cifar,
    folder: Annotated[str | None, Argument(metavar="[FOLDER]", help="By default, where a dataset would look.")] = None,
    as_json: Json = False,
) -> None:
    """Download CIFAR for offline use."""
    _run("fetch", as_json, name.value, folder)


@app.command()
def cache(
    kinds: Annotated[
        list[str] | None, Argument(metavar="[KIND]...", help="indexes, inflated, seek, cifar, blocks or partial.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete what would be shown.")] = False,
    cache_dir: Annotated[str | None, Option(metavar="FOLDER", help="A dataset's cache_dir, for its blocks.")] = None,
    as_json: Json = False,
) -> None:
    """Show or clear the cache."""
    _run("cache", as_json, kinds, clear, cache_dir)


@app.command()
def warm(as_json: Json = False) -> None:
    """Compile every kernel now, as in an image's build."""
    _run("warm", as_json)


def _run(command: str, as_json: bool, *arguments: Any) -> None:
    os.environ["DALI_TORCH_BACKGROUND_COMPILE"] = "0"  # Stand-ins would skew `bench`, and build no seek tables.
    try:
        work: Callable[..., Result] = import_module(f"dali_torch.cli.{command}").run
        result = work(*arguments)
    except Exception as error:  # A config's transforms can raise anything.
        if os.environ.get("DALI_TORCH_TRACEBACK") == "1":
            raise
        message = _explain(error)
        _print(f"dali-torch {command}: {message}", to_stderr=True)
        bad_data = isinstance(error, DataError) and not isinstance(error, FileNotFoundError)
        result = Result({"error": message}, [], BAD_DATA if bad_data else MISUSE)
    for line in [json.dumps(result.facts, indent=2)] if as_json else result.lines:
        _print(line)
    raise typer.Exit(result.code)


def _explain(error: Exception) -> str:
    parts = [str(error), *getattr(error, "__notes__", ())]
    if not isinstance(error, DataError | OSError | ValueError | ImportError):
        parts = [f"{type(error).__name__}:", *parts, "DALI_TORCH_TRACEBACK=1 shows where."]
    return " ".join(parts)


def _print(line: str, to_stderr: bool = False) -> None:
    """File names and feature keys need not be text that the terminal can encode."""
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    typer.echo(line.encode(encoding, "backslashreplace").decode(encoding), err=to_stderr)


def main() -> None:
    app(prog_name="dali-torch")
