import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
os.environ["DALI_TORCH_BACKGROUND_COMPILE"] = "0"  # Tests are of the kernels, even when the cache is empty.

pytest_plugins = ["tests.s3", "tests.clouds", "tests.gpu", "tests.kernels"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Each test has an empty cache, no launcher, dummy AWS keys and no endpoint beyond loopback."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "CIFAR", "STORE_CIFAR", "DALI_TORCH_DOWNLOAD")) or name.endswith(
            ("RANK", "WORLD_SIZE")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("CIFAR10_MIRROR", "http://127.0.0.1:9")
    monkeypatch.setenv("CIFAR100_MIRROR", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing-secret")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public sample data. Tests that need it are skipped without it."""
    if not os.environ.get("DALI_TORCH_TEST_DATA"):
        pytest.skip("DALI_TORCH_TEST_DATA is not set")
    return Path(os.environ["DALI_TORCH_TEST_DATA"])
