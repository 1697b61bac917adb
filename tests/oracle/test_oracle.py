import pytest

from tests.oracle.program import write_data
from tests.oracle.run import failures

GROUPS, SCRIPTS = 6, 100


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("oracle"))


@pytest.mark.parametrize("first", range(0, GROUPS * SCRIPTS, SCRIPTS))
def test_random_scripts_give_what_torch_gives(root, first):
    failed = list(failures(root, range(first, first + SCRIPTS)))
    assert not failed, f"{failed[0]}\nRun it again: python -m tests.oracle --scripts 1 --first {failed[0].script.seed}"
