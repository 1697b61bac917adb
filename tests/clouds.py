"""Keeps every cloud library on loopback, and gives tests a server that stands for each store.

Importing it turns off the libraries' look-ups of metadata servers and their telemetry, which some read only once.
"""

import os
from contextlib import contextmanager

import pytest

from tests.cloud_server import ACCOUNT, ACCOUNT_KEY, Server
from tests.s3_proxy import loopback

SCHEMES = ("gs", "az", "http", "hf")
NOWHERE = "http://127.0.0.1:9"
QUIET = {
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "CLOUDSDK_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": NOWHERE,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_TOKEN_PATH": os.devnull,
    "NETRC": os.devnull,
    "no_proxy": "127.0.0.1,localhost,::1",
}


def environment(url):
    """The variables that send every library to `url`, with dummy keys, and nowhere else."""
    loopback(url)
    azure = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={url}/{ACCOUNT};"
    return QUIET | {"STORAGE_EMULATOR_HOST": url, "AZURE_STORAGE_CONNECTION_STRING": azure, "HF_ENDPOINT": url}


for _name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_", "HF_TOKEN", "HUGGING"))]:
    del os.environ[_name]
os.environ.update(environment(NOWHERE))


@contextmanager
def serving(folder, monkeypatch):
    with Server(folder) as server:
        for name, value in (environment(server.url) | {"HF_HUB_OFFLINE": "0"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("dali_torch.storage.requests.FIRST_PAUSE_SECONDS", 0.001)
        yield server


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Serves `cloud.folder`, as `cloud.uri(scheme, name)`."""
    pytest.importorskip("huggingface_hub")
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served", monkeypatch) as server:
        yield server
