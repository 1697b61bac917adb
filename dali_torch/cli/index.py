"""`dali-torch index`. Only --seek and image folders import torch."""

from __future__ import annotations

from collections import Counter
from typing import Any

from dali_torch.cache.indexes import is_compressed
from dali_torch.cli.console import BAD_DATA, Result, counted, listed
from dali_torch.cli.output import inside, write
from dali_torch.cli.sources import Pictures, Tables, Tars, files_of, find_source, total_size
from dali_torch.errors import DataError, without_queries
from dali_torch.formats.tfrecord.framing import TFRecord, scan
from dali_torch.formats.tfrecord.index import format_index
from dali_torch.formats.webdataset import index as tar_index
from dali_torch.formats.webdataset.members import Tar
from dali_torch.native.jit import U8
from dali_torch.sources.tfrecord import shards as tfrecord_shards
from dali_torch.sources.webdataset import shards as tar_shards
from dali_torch.sources.webdataset.listing import members_in
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks, in_parallel
from dali_torch.storage.paths import Finder, to_uri


def run(
    paths: list[str], out: str | None, seek: bool, keys: list[str] | None, split: str | None, name: str | None
) -> Result:
    source = find_source(Finder(), paths, split, name)
    if isinstance(source, Pictures) and not seek:
        raise ValueError(f"{source.root} is an image folder, which needs no index. Did you mean --seek, or pack?")
    if isinstance(source, Tables) and not seek:
        raise ValueError("A Parquet file has its index in its footer, and needs no other. Did you mean --seek?")
    outcomes = [] if isinstance(source, Pictures | Tables) else _index_all(source, out)
    problems = [outcome for outcome in outcomes if isinstance(outcome, DataError)]
    done = [outcome for outcome in outcomes if isinstance(outcome, dict)]
    facts: dict[str, Any] = {"files": done, "records": sum(each["records"] for each in done)}
    lines = [f"Indexed {counted(facts['records'], 'record')} in {counted(len(done), 'file')}."] if outcomes else []
    if compressed := sum(each["index"] is None for each in done):
        lines.append(f"No .idx can address compressed data, so the cache has {counted(compressed, 'inflated file')}.")
    if seek:
        from dali_torch.cli.examine import examine
        from dali_torch.images.decode import table_store

        if isinstance(source, Tars | list):
            indexed = {each["file"] for each in done}
            source = type(source)([file for file in files_of(source) if without_queries(file.uri) in indexed])
        found = examine("Building seek tables", source, _build_table, keys)
        problems += found.problems
        facts |= {"seek_tables": found.pictures, "seek_cache_full": not table_store().writable}
        lines.append(f"Seek tables serve {counted(found.pictures, 'picture')}. Any others are decoded whole.")
        if facts["seek_cache_full"]:
            lines.append("The cache is full or read-only. See DALI_TORCH_SEEK_CACHE_GB and DALI_TORCH_CACHE.")
    return Result({**facts, "problems": listed(problems)}, [*map(str, problems), *lines], BAD_DATA if problems else 0)


def _tfrecord_index(file: File, chunks: Chunks) -> tuple[bytes, int]:
    bounds = scan(chunks(file), file.uri)
    return format_index(bounds), len(bounds) - 1


def _tar_index(file: File, _: Chunks) -> tuple[bytes, int]:
    members = members_in(file)
    return tar_index.format_index(members), int(members.lasts().sum())


_TFRECORD: tuple[Any, ...] = TFRecord(), tfrecord_shards.open_shards, _tfrecord_index
_TAR = Tar(), tar_shards.open_shards, _tar_index


def _index_all(source: list[File] | Tars, out: str | None) -> list[dict[str, Any] | DataError]:
    files = files_of(source)
    container, open_shards, index = _TAR if isinstance(source, Tars) else _TFRECORD
    targets = {
        file: inside(to_uri(out), f"{file.name}.idx") if out else file.sibling(f"{file.name}.idx") for file in files
    }
    target, uses = Counter(targets.values()).most_common(1)[0] if files else ("", 0)
    if uses > 1:
        raise ValueError(f"{uses} files have one name, so each index would be {target}. Index one folder at a time.")

    def work(file: File, chunks: Chunks) -> dict[str, Any] | DataError:
        try:
            if is_compressed(file, container):
                return {
                    "file": without_queries(file.uri),
                    "index": None,
                    "records": len(open_shards(file.uri)[0].offsets) - 1,
                }
            text, records = index(file, chunks)
        except DataError as error:
            return error
        write(targets[file], text)
        return {"file": without_queries(file.uri), "index": targets[file], "records": records}

    return in_parallel("Indexing", work, files, total_size(files))


def _build_table(picture: U8) -> bool:
    """Whether it is a picture whose table the loader keeps."""
    from dali_torch.images.decode import WORTH_STORING, Encoded

    seekable = Encoded([picture], "RGB").seekable(0)
    return len(picture) > WORTH_STORING and seekable is not None and len(seekable[2]) > 0
