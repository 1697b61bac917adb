"""Which files a path stands for, also where it is a folder laid out as on the Hugging Face hub."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from dali_torch.errors import DataError
from dali_torch.sources.tfrecord.pairing import check_shards, find_named, is_data
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder, Paths, to_uris

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_CARD = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_SHARD = re.compile(r"(?:data/)?(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_WORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_NO_SPLIT = "(in no split)"


class Found(NamedTuple):
    files: list[File]
    classes: dict[str, list[str]]  # By column, from the dataset's card.


def is_parquet_name(name: str) -> bool:
    return bool(_PARQUET_NAME.search(name))


def find_parquet(finder: Finder, path: Paths, split: str | None = None, name: str | None = None) -> Found:
    uris = to_uris(path)
    if split is None and name is None and len(uris) > 1 and all(map(is_parquet_name, uris)):
        return Found(find_named(finder, uris, is_parquet_name), {})  # Their look-ups overlap.
    parts = [_entry(finder, uri, split, name) for uri in uris]
    return Found([file for part in parts for file in part.files], parts[0].classes)


def _entry(finder: Finder, uri: str, split: str | None, name: str | None) -> Found:
    if not finder.is_folder(uri):
        files = find_named(finder, uri, is_parquet_name)
        if split is not None or name is not None:
            raise DataError("split= and name= choose among a folder's files. Give the folder, or leave them out.", uri)
        return Found(files, {})
    folder = uri.removesuffix("/") + "/"
    if finder.is_folder(f"{folder}_delta_log"):
        raise DataError("it is a Delta table, whose folder also holds deleted rows. List its current files.", uri)
    card = _card(finder, folder)
    try:
        config = _config(card, name, uri)
        root = folder + f"{config.get('data_dir') or ('' if config or not name else name)}/".removeprefix("/")
        if patterns := config.get("data_files"):
            wanted = _choose(_patterns(patterns), split, uri)
            files = find_named(finder, [root + each.removeprefix("./") for each in wanted], is_parquet_name)
        else:
            files = _choose(_by_split(finder, root), split, uri)
            check_shards(files, root)
    except (TypeError, KeyError, AttributeError):
        raise DataError(
            "its configs are not as the hub describes them. Give the files.", f"{folder}README.md"
        ) from None
    return Found(files, _classes(card, config.get("config_name", "default")))


def _card(finder: Finder, folder: str) -> dict[str, Any]:
    file = finder.get(f"{folder}README.md")
    if not (front := file and _CARD.match(file.read().decode("utf-8-sig", "replace"))):
        return {}
    try:
        card = yaml.load(front[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        raise DataError("its header is not YAML. Correct it, or give the files.", f"{folder}README.md") from None
    return card if isinstance(card, dict) else {}


def _config(card: dict[str, Any], name: str | None, uri: str) -> dict[str, Any]:
    configs = {str(each["config_name"]): each for each in card.get("configs") or ()}
    defaults = [key for key, each in configs.items() if each.get("default") or key == "default" or len(configs) == 1]
    if configs and (name or next(iter(defaults), None)) not in configs:
        raise NotFound(f"choose one of its configs with name=: {', '.join(configs)}.", uri)
    return configs[name or defaults[0]] if configs else {}


def _patterns(files: Any) -> dict[str, list[str]]:
    """A config's `data_files`, by split."""
    if isinstance(files, list) and all(isinstance(each, dict) for each in files):
        files = {each["split"]: each["path"] for each in files}
    by_split = files if isinstance(files, dict) else {"train": files}
    return {str(split): [each] if isinstance(each, str) else each for split, each in by_split.items()}


def _by_split(finder: Finder, root: str) -> dict[str, list[File]]:
    """By `train-00000-of-00004`, else by a word in a folder's name, else by one in the file's."""
    named = {file.uri.removeprefix(root): file for file in finder.find(f"{root}**/*", is_data, is_parquet_name)}
    splits: dict[str, list[File]] = defaultdict(list)
    for relative, file in named.items():
        if not any(part.startswith("_") and "=" not in part for part in relative.split("/")):  # Spark's own.
            folders, _, own = relative.rpartition("/")
            shard = _SHARD.fullmatch(relative)
            splits[shard[1] if shard else _word_in(folders) or _word_in(own) or _NO_SPLIT].append(file)
    return {"train": splits[_NO_SPLIT]} if list(splits) == [_NO_SPLIT] else splits


def _word_in(text: str) -> str | None:
    return next(
        (split for split, words in _WORDS.items() if re.search(rf"(?<![a-zA-Z])({words})(?![a-zA-Z])", text)), None
    )


def _choose(splits: dict[str, Any], split: str | None, uri: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        asked = "choose one of its splits with split=" if split is None else f"it has no split {split!r}, only these"
        raise NotFound(f"{asked}: {', '.join(splits)}. Or give the files, and take a part of them with Subset.", uri)
    return splits[split]


def _classes(card: dict[str, Any], config: str) -> dict[str, list[str]]:
    classes = {}
    with suppress(TypeError, KeyError, AttributeError):
        infos = card["dataset_info"]
        for info in infos if isinstance(infos, list) else [infos]:
            for column in info["features"] if str(info.get("config_name", config)) == str(config) else ():
                with suppress(TypeError, KeyError, ValueError):
                    names = column["dtype"]["class_label"]["names"]
                    ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
                    classes[column["name"]] = list(map(str, ordered))
    return classes
