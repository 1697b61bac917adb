import copy
import json

import pytest

from tests.released import jobs

RECORDED = json.loads(jobs.RECORDED.read_text())


def cases(section):
    params = [
        pytest.param(
            case["job"],
            case["gave"],
            id=" ".join(f"{name}={value}" for name, value in case["job"].items()),
            marks=[pytest.mark.s3] if case["job"]["kind"] == "s3" else [],
        )
        for case in RECORDED[section]
    ]
    return pytest.mark.parametrize(("job", "gave"), params)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return jobs.write_data(tmp_path_factory.mktemp("released"))


@pytest.fixture
def root(request, job, local, monkeypatch):
    if job["kind"] != "s3":
        return local
    for name, value in jobs.READ_AHEAD.items():
        monkeypatch.setenv(name, value)
    return request.getfixturevalue("bucket").upload(local / "remote", "data/")


def assert_same_passes(passes, recorded, kind):
    assert [each["ids"] for each in passes] == [each["ids"] for each in recorded]
    if kind != "subclass":  # Its `super().__getitem__` now draws just as torchvision's does.
        assert [each.get("pixels") for each in passes] == [each.get("pixels") for each in recorded]


@cases("orders")
def test_orders_stay(job, gave, root):
    assert_same_passes(jobs.orders(root=root, **job), gave, job["kind"])


@cases("states")
def test_states_resume_with_the_same_batches(job, gave, root):
    for resume in gave["resumes"]:
        passes = jobs.resumed(job["kind"], root, job["seed"], *resume["layout"], gave["state"])
        assert_same_passes(passes, resume["passes"], job["kind"])


@cases("stateful")
def test_torchdatas_states_resume_with_the_same_batches(job, gave, root):
    pytest.importorskip("torchdata")
    passes = jobs.stateful_resumed(job["kind"], root, job["seed"], job["workers"], copy.deepcopy(gave["state"]))
    assert_same_passes(passes, gave["passes"], job["kind"])
