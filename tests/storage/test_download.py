import pytest

from dali_torch.storage import download as module
from dali_torch.storage.download import DownloadError, download
from tests.cifar import Server, md5

CONTENT = bytes(range(250)) * 4000
MD5 = md5(CONTENT)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(module, "FIRST_PAUSE", 0)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("DALI_TORCH_DOWNLOAD_RETRIES", "2")
    with Server(CONTENT) as server:
        yield server


def get(server, checksum=MD5, limit=10**6):
    return download(f"{server.url}/file.bin?signature=secret", checksum, limit, "Try a mirror.")


def test_a_download_shows_its_progress(server, capsys):
    assert get(server) == CONTENT
    assert "file.bin: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["no-length"], [None]),
        ([503, 429], [None, None, None]),
        (["corrupt"], [None, None]),
        (["cut", "cut"], [None, "bytes=500000-", "bytes=750000-"]),
        (["cut", "no-range"], [None, "bytes=500000-"]),
        (["cut", "corrupt"], [None, "bytes=500000-", None]),
    ],
)
def test_passing_faults_are_retried_from_where_they_struck(server, faults, ranges):
    server.faults += faults
    assert get(server) == CONTENT
    assert [asked for _, asked in server.requests] == ranges


def test_without_a_checksum_a_short_body_is_fetched_from_its_start(server):
    server.faults.append("cut")
    assert get(server, checksum=None) == CONTENT
    assert [asked for _, asked in server.requests] == [None, None]


@pytest.mark.parametrize(
    ("fault", "attempts", "cause"),
    [(500, 3, "500"), (404, 1, "404"), ("cut", 3, "closed after"), ("corrupt", 2, "md5"), ("stall", 3, "timed out")],
)
def test_lasting_faults(server, monkeypatch, fault, attempts, cause):
    if fault == "stall":
        monkeypatch.setenv("DALI_TORCH_DOWNLOAD_TIMEOUT", "0.1")
    server.faults += [fault] * 5
    with pytest.raises(DownloadError, match=rf"/file\.bin: .*attempt {attempts} .*{cause}.*Try a mirror"):
        get(server)


@pytest.mark.parametrize("fault", [None, "no-length"])
def test_a_file_over_the_limit(server, fault):
    server.faults.append(fault)
    with pytest.raises(DownloadError, match=r"attempt 1 .*more than 1,000 bytes"):
        get(server, limit=1000)


@pytest.mark.parametrize(("setting", "value"), [("TIMEOUT", "0"), ("TIMEOUT", "soon"), ("RETRIES", "-1")])
def test_bad_settings(server, monkeypatch, setting, value):
    monkeypatch.setenv(f"DALI_TORCH_DOWNLOAD_{setting}", value)
    with pytest.raises(ValueError, match=f"DALI_TORCH_DOWNLOAD_{setting} is '{value}'"):
        get(server)
