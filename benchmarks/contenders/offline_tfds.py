"""TensorFlow and TFDS, imported with their look-ups of Google's cloud turned off."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9", GOOGLE_AUTH_TOKEN_FOR_TESTING="none")
tf, tfds = import_module("tensorflow"), import_module("tensorflow_datasets")
import_module("tensorflow_datasets.core.utils.gcs_utils")._is_gcs_disabled = True


def prepare(folder: Path, features: dict[str, Any], splits: dict[str, Iterable[Any]], shards: int) -> Any:
    """Has TFDS write a dataset, which is named after the parent of `folder`. Gives the builder that reads it."""

    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION, name = tfds.core.Version("1.0.0"), folder.parent.name.replace("-", "_")

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _: Any) -> Any:
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples: Iterable[Any]) -> Any:
            return enumerate(examples)

    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        builder = Made(data_dir=scratch)
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
        builder.download_and_prepare(download_config=config)
        shutil.move(builder.data_dir, folder)
    return tfds.builder_from_directory(folder)
