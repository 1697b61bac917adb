"""Datasets, transforms and loaders from YAML.

settings:                        # The script's own, checked against its dataclass.
  root: /data/imagenet
  epochs: 90
data:
  train:
    source:
      type: tfrecord             # Or webdataset, parquet, folder, mix and others, with the class's arguments.
      path: ${settings.root}/train-*
      features:                  # A list gives batches that are tuples, and a mapping gives dicts.
        - {type: Image, key: image/encoded}
        - {type: Int64, key: image/class/label, offset: -1}
    transforms:                  # torchvision.transforms.v2, for each picture without `transforms` of its own.
      - RandomResizedCrop: {size: 224, interpolation: bilinear}
      - RandomHorizontalFlip
      - RandomApply: {p: 0.8, transforms: [{ColorJitter: {brightness: 0.4}}]}
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    loader: {batch_size: 256, shuffle: true, device: auto, memory_format: channels_last}
  mixed:
    source:
      type: mix
      weights: [3, 1]
      datasets:
        - {type: folder, root: /data/photos}
        - {type: cifar10, train: true}
    transforms: ${data.train.transforms}
    loader: {batch_size: 64, shuffle: true}

config = load_config("imagenet.yaml", ["settings.epochs=5", "data.train.loader.batch_size=64"], Settings)
loader = build_loader(config, "train", seed=1)
for epoch in range(config.settings.epochs): ...
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

import dali_torch as dt
from dali_torch.storage.errors import NotFound
from dali_torch.storage.paths import Finder

_ANNOTATIONS = ("Mask", "Boxes", "Keypoints")  # With one of these, `transforms` take the whole sample.
_MOST_BYTES = 64 << 20
_NOT_DATA = "A config is a YAML file in UTF-8 that names the data, and not the data itself. See docs/configs.md."
_FEATURES = ("Int64", "Float32", "Bytes", "Raw", "Image", "Text", "Json", "Tensor", "Record", *_ANNOTATIONS)
# These take Python objects, which only the caller can give.
_CODE = {
    *("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn", "generator"),
    *("transform", "target_transform", "is_valid_file", "loader"),
}
_PLAIN_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": (int, float), "str": str, "None": type(None)}


class ConfigError(ValueError):
    """A mistake in a config or an override. The message names the file and the key.

    Args:
        *args: The message.

    Example:
        >>> from pathlib import Path
        >>> from dali_torch.config import ConfigError, load_config
        >>> _ = Path("slip.yaml").write_text("dta: {}")
        >>> try:
        ...     load_config("slip.yaml")
        ... except ConfigError as error:
        ...     print(error)
        slip.yaml: unknown key 'dta'. Did you mean 'data'?
    """


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config, as `load_config` returns it.

    Args:
        path: The file that it came from, which errors name.
        data: The sections under the key `data`, by name, as plain dicts and lists.
        settings: An instance of the dataclass that `load_config` was given, or else a dict.

    Example:
        >>> from dali_torch.config import Config
        >>> config = Config("job.yaml", {"train": {"source": {"type": "folder", "root": "pictures"}}}, {"epochs": 5})
        >>> config.first, config.settings["epochs"]
        ('train', 5)
    """

    path: str
    data: dict[str, Any]
    settings: Any

    @property
    def first(self) -> str:
        """The name of the first section of `data`."""
        if not self.data:
            raise ConfigError(f"{self.path}: it has no section under the key 'data'. Add one, such as 'train'.")
        return next(iter(self.data))


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = (), settings: type | None = None) -> Config:
    """Read a file, apply overrides, and check all of it. No dataset is opened.

    Args:
        path: The YAML file, local or remote.
        overrides: Changes to it, each as `key.sub=value`.
        settings: A dataclass, against which the values under the key `settings` are checked.

    Raises:
        ConfigError: The file or an override has a mistake.

    Example:
        >>> from pathlib import Path
        >>> from dali_torch.config import load_config
        >>> text = "data: {train: {source: {type: folder, root: pictures}, loader: {batch_size: 4}}}"
        >>> _ = Path("job.yaml").write_text(text)
        >>> load_config("job.yaml", ["data.train.loader.batch_size=6"]).data["train"]["loader"]
        {'batch_size': 6}
    """
    path = os.fspath(path)
    with _at(path):
        tree = _read(path)
        given = tree.get("settings") or {}
        tree.settings = OmegaConf.merge(OmegaConf.structured(settings), given) if settings else given
        for override in overrides:
            with _at(f"override {override!r}"):
                _override(tree, override, typed=settings is not None)
        _known(tree, ("data", "settings"))
        plain: Any = OmegaConf.to_object(tree)
        with _at("data"):
            data = _mapping(plain.get("data"))
        for name, section in data.items():
            _section(section, f"data.{name}")
    return Config(path, data, plain["settings"])


def build_dataset(config: Config, name: str) -> Any:
    """The dataset of the section `data.name`, with its transforms.

    Args:
        config: What `load_config` returned.
        name: The section's name, such as `"train"`.

    Example:
        >>> from pathlib import Path
        >>> from dali_torch.config import build_dataset, load_config
        >>> text = "data: {train: {source: {type: folder, root: pictures}, loader: {batch_size: 4}}}"
        >>> _ = Path("job.yaml").write_text(text)
        >>> build_dataset(load_config("job.yaml"), "train").classes
        ['cat', 'dog']
    """
    with _at(config.path):
        return _named(config, name)[0]()


def build_loader(config: Config, name: str, **overrides: Any) -> dt.DataLoader:
    """The loader of the section `data.name`.

    Args:
        config: What `load_config` returned.
        name: The section's name, such as `"train"`.
        **overrides: Arguments of `DataLoader`, which win over the file's.

    Example:
        >>> from pathlib import Path
        >>> from dali_torch.config import build_loader, load_config
        >>> text = "data: {train: {source: {type: folder, root: pictures}, loader: {batch_size: 4}}}"
        >>> _ = Path("job.yaml").write_text(text)
        >>> len(build_loader(load_config("job.yaml"), "train", batch_size=6))
        2
    """
    with _at(config.path):
        dataset, arguments = _named(config, name)
        arguments = {**arguments, **overrides, "dataset": overrides["dataset"] if "dataset" in overrides else dataset()}
        with _at(f"data.{name}.loader"):
            return dt.DataLoader(**arguments)


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Say where in the config a mistake is."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{place}: {error.full_key} has no value. Give it one, as {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise ConfigError(f"{place}: {key}{str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{place}: it is nested too deeply, or holds itself.") from None
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(f"{place}: {error}") from (None if isinstance(error, ConfigError) else error)


def _read(path: str) -> DictConfig:
    file = Finder().get(path)
    if file is None:
        raise NotFound("there is no such config file. Check the path.", path)
    if file.size > _MOST_BYTES:
        raise ConfigError(f"it is over the limit of {_MOST_BYTES >> 20} MiB. {_NOT_DATA}")
    stream = io.BytesIO(file.read())  # Given bytes, YAML finds the encoding.
    stream.name = file.name
    try:
        with suppress(OSError):  # How OmegaConf refuses a lone number.
            if isinstance(tree := OmegaConf.load(stream), DictConfig):
                return tree
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"it is not text ({error.reason}, at position {error.position}). {_NOT_DATA}") from None
    raise ConfigError("it must be a mapping, with the keys data and settings.")


def _override(tree: DictConfig, override: str, typed: bool) -> None:
    key, equals, _ = override.partition("=")
    if not equals:
        raise ConfigError("write it as key.sub=value.")
    # The user chooses these names, so a later check could not tell a slip from a new one.
    top, *rest = key.split(".")
    if rest and (top == "data" or (top == "settings" and not typed)):
        _known([rest[0]], _mapping(OmegaConf.to_container(tree).get(top)))  # type: ignore[union-attr]
    tree.merge_with_dotlist([override])


def _known(keys: Collection[Any], allowed: Collection[Any], what: str = "key") -> None:
    choices = sorted(map(str, allowed))
    for key in keys:
        if str(key) not in choices:
            close = difflib.get_close_matches(str(key), choices, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(choices) or 'none'}."
            raise ConfigError(f"unknown {what} {key!r}. {hint}")


def _mapping(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ConfigError(f"expected a mapping, not {value!r}.")
    return dict(value or {})


def _list(value: Any) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ConfigError(f"expected a list, not {value!r}.")
    return value or []


def _typed(spec: Any, types: Collection[str]) -> tuple[str, dict[str, Any]]:
    arguments = _mapping(spec)
    if "type" not in arguments:
        raise ConfigError(f"'type' is missing among the keys {list(arguments)}. It is one of: {', '.join(types)}.")
    _known([arguments["type"]], types, "type")
    return arguments.pop("type"), arguments


def _check_arguments(arguments: dict[str, Any], cls: type) -> None:
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(cls).parameters.items()
        if name not in _CODE and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    _known(arguments, parameters)
    for name, parameter in parameters.items():
        types = [_PLAIN_TYPES.get(part) for part in str(parameter.annotation).split(" | ")]
        if name not in arguments:
            if parameter.default is parameter.empty:
                raise ConfigError(f"the key {name!r} is missing.")
        elif None not in types and not isinstance(arguments[name], tuple(types)):  # type: ignore[arg-type]
            raise ConfigError(f"{name} must be {parameter.annotation}, not {arguments[name]!r}.")


def _named(config: Config, name: str) -> tuple[Callable[[], Any], dict[str, Any]]:
    _known([name], config.data, "section")
    return _section(config.data[name], f"data.{name}")


def _section(spec: Any, place: str) -> tuple[Callable[[], Any], dict[str, Any]]:
    """What opens the section's dataset, and its loader's arguments."""
    with _at(place):
        section = _mapping(spec)
        _known(section, ("source", "transforms", "loader"))
    with _at(f"{place}.transforms"):
        transform = _compose(section.get("transforms"))
    with _at(f"{place}.source"):
        dataset = _source(section.get("source"), transform)
    with _at(f"{place}.loader"):
        arguments = _mapping(section.get("loader"))
        collate = {"collate_fn": _collate(arguments.pop("collate_fn"))} if "collate_fn" in arguments else {}
        _check_arguments(arguments, dt.DataLoader)
        if arguments.get("memory_format") is not None:
            arguments["memory_format"] = _from_torch(arguments["memory_format"], torch.memory_format)
        if "batch_transform" in arguments:
            arguments["batch_transform"] = _compose(arguments["batch_transform"])
    return dataset, arguments | collate


def _collate(spec: Any) -> Any:
    name, given = next(iter(spec.items())) if isinstance(spec, dict) and len(spec) == 1 else (spec, None)
    _known([name], ("as_lists", "padded"), "collate_fn")
    return dt.as_lists if name == "as_lists" else dt.padded(**_mapping(given))


def _source(spec: Any, transform: Any) -> Callable[[], Any]:
    kind, arguments = _typed(spec, _SOURCES)
    if "transforms" in arguments:
        transform = _compose(arguments.pop("transforms"))
    name, prepare = _SOURCES[kind]
    return prepare(getattr(dt, name), arguments, transform)


def _with_transform(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    _check_arguments(arguments, source)
    return functools.partial(source, **arguments, transform=transform)


def _with_targets(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    _check_arguments(arguments, source)
    return functools.partial(source, **arguments, transforms=transform or _compose(["Identity"]))


def _with_features(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    _check_arguments(arguments, source)
    with _at("features"):
        joint = _is_annotated(arguments.get("features"))
        arguments["features"] = _features(arguments.get("features"), None if joint else transform)
    return functools.partial(source, **arguments, transforms=transform if joint else None)


def _listed(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    if "masks" not in arguments:
        return _with_transform(source, arguments, transform)
    arguments["targets"] = _list(arguments.pop("masks"))
    return _with_targets(source, arguments, transform)


def _mixed(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    _check_arguments(arguments, source)
    parts = []
    for number, part in enumerate(_list(arguments.pop("datasets"))):
        with _at(f"datasets.{number}"):
            parts.append(_source(part, transform))
    return lambda: source([part() for part in parts], **arguments)


def _weighted(source: type, arguments: dict[str, Any], transform: Any) -> Callable[[], Any]:
    inner = arguments.pop("dataset", None)
    _check_arguments(arguments, source)
    with _at("dataset"):
        whole = _source(inner, transform)
    return lambda: source(whole(), **arguments)


# For each type of source: its class, and what checks its arguments and hands it the transforms.
_SOURCES = {
    "tfrecord": ("TFRecordDataset", _with_features),
    "webdataset": ("WebDataset", _with_features),
    "parquet": ("ParquetDataset", _with_features),
    "tfds": ("TFDS", _with_transform),
    "rlds": ("RLDS", _with_transform),
    "cifar10": ("CIFAR10", _with_transform),
    "cifar100": ("CIFAR100", _with_transform),
    "folder": ("ImageFolder", _with_transform),
    "list": ("ImageList", _listed),
    "coco": ("CocoDetection", _with_targets),
    "mix": ("Mix", _mixed),
    "weighted": ("Weighted", _weighted),
}


def _is_annotated(spec: Any) -> bool:
    parts = spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else ()
    return any(isinstance(part, dict) and (part.get("type") in _ANNOTATIONS or _is_annotated(part)) for part in parts)


def _features(spec: Any, transform: Any) -> Any:
    named = spec if isinstance(spec, dict) else dict(enumerate(_list(spec)))
    features = {}
    for name, item in named.items():
        with _at(str(name)):
            if isinstance(item, dict) and "type" not in item and _is_annotated(item):
                features[name] = _features(item, None)
            else:
                features[name] = item if isinstance(item, str) else _feature(item, transform)
    if transform is not None and not any(isinstance(feature, dt.Image) for feature in features.values()):
        raise ConfigError("transforms apply to pictures. Add a feature such as {type: Image, key: image/encoded}.")
    return None if spec is None else features if isinstance(spec, dict) else tuple(features.values())


def _feature(spec: Any, transform: Any) -> Any:
    kind, arguments = _typed(spec, _FEATURES)
    if kind == "Image" and "transforms" in arguments:
        transform = _compose(arguments.pop("transforms"))
    _check_arguments(arguments, getattr(dt, kind))
    return dt.Image(**arguments, transform=transform) if kind == "Image" else getattr(dt, kind)(**arguments)


def _compose(specs: Any) -> Any:
    if not _list(specs):
        return None
    from torchvision.transforms import v2  # It takes seconds to import, and tabular data does without it.

    return v2.Compose([_transform(spec) for spec in specs])


def _transform(spec: Any) -> Any:
    from torchvision.transforms import v2

    if not isinstance(spec, str) and not (isinstance(spec, dict) and len(spec) == 1):
        raise ConfigError(f"write each transform as Name or as Name: {{argument: value}}, not {spec!r}.")
    name, given = (spec, None) if isinstance(spec, str) else next(iter(spec.items()))
    classes = {
        name: each for name, each in vars(v2).items() if inspect.isclass(each) and issubclass(each, v2.Transform)
    }
    _known([name], classes.keys() - {"Transform", "Lambda"}, "transform")
    with _at(name):
        arguments = _mapping(given)
        _check_arguments(arguments, classes[name])
        return classes[name](**{key: _argument(key, value) for key, value in arguments.items()})


def _argument(name: str, value: Any) -> Any:
    from torchvision.transforms import v2

    if name == "transforms":
        return [_transform(spec) for spec in _list(value)]
    if name in ("dtype", "fill") and isinstance(value, dict):
        import PIL.Image
        from torchvision import tv_tensors

        kinds = {"Image": (tv_tensors.Image, PIL.Image.Image), "Mask": (tv_tensors.Mask,), "others": ("others",)}
        _known(value, kinds)
        return {
            kind: None if each is None else _argument(name, each) for key, each in value.items() for kind in kinds[key]
        }
    if name == "dtype":
        return _from_torch(value, torch.dtype)
    if name in ("interpolation", "policy"):
        members = (v2.InterpolationMode if name == "interpolation" else v2.AutoAugmentPolicy).__members__
        spelt = str(value).lower().replace("-", "_")
        _known([spelt], [member.lower() for member in members], name)
        return members[spelt.upper()]
    return tuple(value) if isinstance(value, list) else value


def _from_torch(name: Any, kind: type) -> Any:
    choices = {key: value for key, value in vars(torch).items() if type(value) is kind}
    name = str(name).removeprefix("torch.")
    _known([name], choices, kind.__name__)
    return choices[name]
