"""`dali-torch fetch`."""

from __future__ import annotations

import shlex

from dali_torch.cli.console import Result
from dali_torch.sources.cifar.files import Name, fetch_cifar
from dali_torch.sources.cifar.settings import settings_for_loading


def run(dataset: str, folder: str | None) -> Result:
    name: Name = "CIFAR10" if dataset == "cifar10" else "CIFAR100"
    place = str(fetch_cifar(name, folder or settings_for_loading(name, None, None).place))
    return Result(
        {"name": dataset, "folder": place},
        [f"{name} is in {place}. Pass that as root, or set {name}_DATASET_PATH={shlex.quote(place)}"],
    )
