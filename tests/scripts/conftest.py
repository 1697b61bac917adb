import pytest

from tests.scripts.data import write_data


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("scripts"))
