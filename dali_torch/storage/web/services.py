"""What is particular to each cloud that is reached through its fsspec library."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from typing import Any
from urllib.parse import quote

from dali_torch.errors import DataError
from dali_torch.extras import require
from dali_torch.storage.errors import Denied, NotFound
from dali_torch.storage.requests import plain_etag
from dali_torch.storage.store import Stamp
from dali_torch.storage.web.fsspec import Fsspec
from dali_torch.storage.web.store import Link

_UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}


class Google(Fsspec):
    """A file's version is its generation. Asking for that one fails once it is gone."""

    name, form, variables = "Google Cloud Storage", "gs://bucket/name", ("GOOGLE_", "STORAGE_EMULATOR_", "GCSFS_")
    version_headers = ("X-Goog-Generation",)
    advice = "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."

    def connect(self) -> Any:
        # The package's default class adds gRPC, which does not survive a fork.
        system = require("gcsfs.core", "gs", "gs://").GCSFileSystem
        return system(access="read_write", **_UNCACHED)

    def link_in(self, system: Any, path: str, version: str) -> Link:
        headers = {"Accept-Encoding": "gzip"}  # Else a file that is marked as gzip is inflated, and has no ranges.
        system.credentials.apply(headers)
        return Link(system.url(path) + f"&generation={version}" * bool(version), headers)

    def version_in(self, entry: dict[str, Any]) -> str:
        return str(entry.get("generation") or "")

    def entries(self, system: Any, folder: str, stem: str) -> Any:
        return system.ls(folder, detail=True, prefix=stem)


class Azure(Fsspec):
    """A file's version is its ETag."""

    name, form, variables = "Azure Blob Storage", "az://container/name", ("AZURE_",)
    version_headers = ("ETag",)
    advice = (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key, a SAS token or `az login`."
        " For a public container, set AZURE_STORAGE_ANON=true."
    )
    _token: tuple[Any, Any] = None, None  # A credential and its last token. Some start a program to make each.

    def connect(self) -> Any:
        anonymous = os.environ.get("AZURE_STORAGE_ANON", "").lower() not in ("", "0", "f", "false")
        return require("adlfs", "az", "az://").AzureBlobFileSystem(anon=anonymous, **_UNCACHED)

    def link_in(self, system: Any, path: str, version: str) -> Link:
        from azure.storage.blob import generate_blob_sas

        client, (container, _, blob) = system.service_client, path.partition("/")
        (account, _, signature), headers = client.url.partition("?"), {"x-ms-version": client.api_version}
        if key := getattr(client.credential, "account_key", None):
            expiry = datetime.now(timezone.utc) + timedelta(hours=1)
            name = client.credential.account_name
            signature = generate_blob_sas(name, container, blob, account_key=key, permission="r", expiry=expiry)
        elif credential := system.sync_credential:
            if self._token[0] is not credential or self._token[1].expires_on < time.time() + 120:
                self._token = credential, credential.get_token("https://storage.azure.com/.default")
            headers["Authorization"] = f"Bearer {self._token[1].token}"
        return Link(f"{account.rstrip('/')}/{quote(path)}{'?' * bool(signature)}{signature}", headers)

    def version_in(self, entry: dict[str, Any]) -> str:
        return plain_etag(entry.get("etag") or "")


class Hub(Fsspec):
    """A file's version is the hash of its content. The hub names it, and redirects to a host that has its own ETag."""

    name, form, variables = "the Hugging Face hub", "hf://datasets/owner/name/path", ("HF_", "HUGGING")
    version_headers = ("X-Linked-ETag", "ETag")
    advice = "For a private or gated repository, set HF_TOKEN or run `hf auth login`, and accept its terms."

    def connect(self) -> Any:
        hub = require("huggingface_hub", "hf", "hf://")
        if require("huggingface_hub.constants", "hf", "hf://").HF_HUB_OFFLINE:
            raise DataError("hf:// cannot be read while HF_HUB_OFFLINE is set. Unset it, or give a local path.")
        return hub.HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, **_UNCACHED)

    def version_of(self, versions: Sequence[str]) -> str:
        return next(filter(None, versions[:-1] or versions), "")

    def stat(self, uri: str) -> Stamp | None:
        return super().stat(uri) if uri.rstrip("/").count("/") > _repository_depth(uri[len("hf://") :]) + 1 else None

    def link_in(self, system: Any, path: str, version: str) -> Link:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        at = self._resolved(system, path)
        url = hf_hub_url(
            at.repo_id, at.path_in_repo, repo_type=at.repo_type, revision=at.revision, endpoint=system.endpoint
        )
        token = build_hf_headers().get("authorization")
        return Link(url, {"Authorization": token} if token else {})

    def version_in(self, entry: dict[str, Any]) -> str:
        return str((entry.get("lfs") or {}).get("sha256") or entry.get("blob_id") or "")

    def entries(self, system: Any, folder: str, stem: str) -> Any:
        self._resolved(system, folder)
        return system.ls(folder, detail=True, refresh=True)

    def _resolved(self, system: Any, path: str) -> Any:
        if path.count("/") < _repository_depth(path) - 1 or path.startswith("buckets/"):
            raise Denied(f"it is not inside a repository. Write {self.form}.", f"hf://{path}")
        try:
            return system.resolve_path(path)
        except FileNotFoundError:
            system.invalidate_cache()
            cause = f"there is no such repository or revision, or it is hidden from you. {self.advice}"
            raise NotFound(cause, f"hf://{path}") from None


def _repository_depth(path: str) -> int:
    """How many parts of a path name its repository. Those of models have no word for their kind."""
    return 3 if path.partition("/")[0] in ("datasets", "spaces") else 2
