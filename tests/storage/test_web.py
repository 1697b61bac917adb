"""gs://, az://, https:// and hf://, through their real libraries, against a server on loopback."""

import multiprocessing
import os
import ssl
import subprocess
import sys
import time
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dali_torch.cache.blocks import BlockCache
from dali_torch.cli.output import write
from dali_torch.errors import DataError
from dali_torch.storage.errors import Changed, Denied, NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder
from dali_torch.storage.stop import Stop
from dali_torch.storage.stores import store_of
from dali_torch.storage.web import services
from tests import clouds
from tests.cloud_server import Server
from tests.s3 import free_port

DATA = bytes(range(256)) * 400
every_store = pytest.mark.parametrize("scheme", clouds.SCHEMES)
listing_stores = pytest.mark.parametrize("scheme", ["gs", "az", "hf"])


def served(cloud, scheme, name="a.bin", content=DATA):
    (cloud.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (cloud.folder / name).write_bytes(content)
    return Finder().find(cloud.uri(scheme, name))[0]


def replace(path, content):
    path.write_bytes(content)
    os.utime(path, ns=(1, 1))


def printed(raised):
    return "".join(
        traceback.format_exception(raised.value)[-1:]
        + [repr(raised.value.__context__)] * (not raised.value.__suppress_context__)
    )


@every_store
def test_ranges_of_large_small_and_empty_files(cloud, scheme):
    file = served(cloud, scheme, "sub folder/é+=.bin")
    assert file.remote and file.size == len(DATA) and file.version and file.name == "é+=.bin"
    assert file.read() == DATA and file.read(1000, 77) == DATA[1000:1077] and file.read(len(DATA) - 1) == DATA[-1:]
    assert served(cloud, scheme, "small", b"abc").read(1) == b"bc"
    assert served(cloud, scheme, "empty", b"").read() == b""
    assert Finder().get(cloud.uri(scheme, "absent")) is None


@listing_stores
def test_patterns_find_what_they_find_on_disk(cloud, scheme):
    names = ["d/a-00000-of-00002", "d/a-00001-of-00002", "d/b.txt", "d/e/c.txt", "d/e/f/g.txt", "dd/x", "top"]
    for number, name in enumerate(names):
        served(cloud, "http", name, DATA[: 500 * number + 1])
    for pattern in ("", "d", "d/", "d/a-*", "d/a@2", "d/**/*.txt", "*/*", "d/a-0000{1..0}-of-00002", "{d/e,dd}"):
        found = Finder().find(cloud.uri(scheme, pattern))
        local = Finder().find(f"{cloud.folder}/{pattern}")
        assert [(file.name, file.read()) for file in found] == [(file.name, file.read()) for file in local], pattern
        assert found == [Finder().get(file.uri) for file in found]  # A listing and a look-up agree on the version.
    for pattern in ("d/z*", "absent", "top/a", "d/a@3"):
        with pytest.raises(NotFound):
            Finder().find(cloud.uri(scheme, pattern))


def test_a_web_server_takes_braces_and_says_why_it_takes_no_glob(cloud):
    for number in range(12):
        served(cloud, "http", f"{number:02}.bin", bytes([number]))
    assert [file.read()[0] for file in Finder().find(cloud.uri("http", "{00..11}.bin"))] == list(range(12))
    for pattern in ("*.bin", "12.bin", "{00..12}.bin"):
        with pytest.raises(DataError, match=r"no such file.*cannot be listed.*braces"):
            Finder().find(cloud.uri("http", pattern))


@every_store
@pytest.mark.parametrize("content", [DATA[::-1], DATA[:-5], None], ids=["same size", "shorter", "deleted"])
def test_a_replaced_file_is_noticed(cloud, scheme, content):
    file, unread = served(cloud, scheme), served(cloud, scheme, "b.bin")
    assert file.read(5, 5) == DATA[5:10]
    for each in (file, unread):
        replace(cloud.folder / each.name, content) if content else (cloud.folder / each.name).unlink()
        with pytest.raises(Changed, match=rf"{each.name}: it was replaced"):
            each.read(5, 5)


@every_store
def test_passing_faults_are_retried_and_lasting_ones_named(cloud, scheme, monkeypatch):
    monkeypatch.setenv("DALI_TORCH_S3_TIMEOUT", "0.3")
    file = served(cloud, scheme)
    cloud.faults += [500, 503, 429, "short", "stall", 401]
    assert file.read() == DATA and not cloud.faults
    monkeypatch.setenv("DALI_TORCH_S3_ATTEMPTS", "3")
    cloud.faults += [503] * 3
    with pytest.raises(DataError, match=r"a\.bin: after 3 attempts, http://127.0.0.1:\d+ answered 503"):
        file.read()


def test_a_server_may_send_less_than_was_asked_for(cloud):
    file, cloud.longest = served(cloud, "http"), 30_000
    assert file.read(5) == DATA[5:]


def test_a_cache_warns_that_it_cannot_tell_versions_without_an_etag(cloud, tmp_path, caplog):
    file, cache = served(cloud, "http"), BlockCache(tmp_path, 10**9)
    for each, warned in ((file, False), (File(file.uri, file.size, ""), True)):
        for _ in range(2):
            cache.read_into(each, 0, memoryview(bytearray(9)))
        assert ("neither an ETag nor a time" in caplog.text) == warned


def test_a_stalled_body_can_be_interrupted(cloud):
    file, stop = served(cloud, "http"), Stop()
    cloud.faults.append("stall")
    with ThreadPoolExecutor(1, initializer=stop.obey) as pool:
        reading = pool.submit(file.read)
        while cloud.faults:
            time.sleep(0.01)
        stop.set()
        assert isinstance(reading.exception(timeout=10), CancelledError)


def test_the_hubs_link_is_kept_until_it_expires_and_gets_no_token(cloud, monkeypatch):
    cloud.token = "hf_hunter2"
    monkeypatch.setenv("HF_TOKEN", cloud.token)
    file = served(cloud, "hf")
    before = cloud.count("/resolve/")
    assert [file.read(at, 9) for at in range(20)] == [DATA[at : at + 9] for at in range(20)]
    assert cloud.count("/resolve/") == before + 1
    cloud.signature += 1
    assert file.read() == DATA and cloud.count("/resolve/") == before + 2
    assert all(("hunter2" in str(each.headers)) != ("/signed/" in each.path) for each in cloud.seen)


def test_a_password_goes_to_its_own_host_only(cloud, tmp_path, monkeypatch):
    served(cloud, "http")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    cloud.token = "Basic bWU6aHVudGVyMg=="
    assert Finder().find(f"{cloud.url}/moved/a.bin")[0].read() == DATA
    assert not any("Authorization" in each.headers for each in cloud.seen if "/signed/" in each.path)


def test_a_signed_link_works_and_is_never_shown(cloud):
    served(cloud, "http")
    (file,) = Finder().find(f"{cloud.other_url}/signed/a.bin?signature=secret0&scope=a/b")
    assert file.name == "a.bin" and file.read() == DATA
    assert Finder().get(file.sibling("a.bin")) == file
    assert {each.target for each in cloud.seen[-2:]} == {"/signed/a.bin?signature=secret0&scope=a/b"}
    with pytest.raises(NotFound, match=r"signed/b\.bin: there is no such file"):
        Finder().find(file.sibling("b.bin"))
    cloud.signature += 1
    with pytest.raises(Denied, match=r"a\.bin: .* answered 403"):
        Finder().find(file.uri)
    with pytest.raises(Denied, match=r"a\.bin: .* answered 403.*may have expired") as raised:
        file.read()
    assert "secret" not in printed(raised)


@every_store
def test_denied_access_says_how_to_get_it(cloud, scheme):
    file = served(cloud, scheme, content=b"abc")
    cloud.token = "another"
    advice = {"gs": "GOOGLE_APPLICATION", "az": "AZURE_STORAGE", "http": "netrc", "hf": "HF_TOKEN"}[scheme]
    with pytest.raises(DataError, match=advice) as raised:
        file.read()
    assert "sig=" not in printed(raised)
    with pytest.raises(DataError, match=advice):
        Finder().find(cloud.uri(scheme, "a.bin" if scheme == "http" else "*"))


def test_googles_and_azures_tokens_are_sent(cloud, monkeypatch):
    from google.oauth2.credentials import Credentials

    files = [served(cloud, scheme, scheme) for scheme in ("gs", "az")]
    cloud.token = "Bearer hunter2"
    monkeypatch.setattr("google.auth.default", lambda **_: (Credentials("hunter2"), None))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "a new setting makes a new connection")
    token = SimpleNamespace(token="hunter2", expires_on=time.time() + 3600)
    client = SimpleNamespace(url=f"{cloud.url}/account/", api_version="2025-01-05", credential=None)
    system = SimpleNamespace(service_client=client, sync_credential=SimpleNamespace(get_token=lambda scope: token))
    monkeypatch.setattr(services.Azure, "connect", lambda self: system)  # The real one takes tokens only over TLS.
    monkeypatch.setenv("AZURE_CLIENT_ID", "a new setting")
    assert [file.read() for file in files] == [DATA, DATA]


def test_what_cannot_be_read_says_why(cloud, monkeypatch):
    file = served(cloud, "http")
    cloud.ranges = False
    assert file.read() == DATA
    for offset in (0, 10):
        with pytest.raises(DataError, match="does not send byte ranges"):
            file.read(offset, 10)
    with pytest.raises(DataError, match="redirects it in a circle"):
        Finder().find(f"{cloud.url}/circle/a")
    with pytest.raises(DataError, match=r"after 3 attempts, http://127.0.0.1:\d+ cannot be reached"):
        Finder().find(f"http://127.0.0.1:{free_port()}/a")
    with pytest.raises(NotFound, match=r"no such repository.*HF_TOKEN"):
        Finder().find("hf://datasets/me/other/*.tar")
    with pytest.raises(OSError, match="can only be read"):
        write(cloud.uri("http", "b"), b"")
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "a new setting")
    with pytest.raises(ImportError, match=r"dali_torch\[gs\]"):
        Finder().find("gs://bucket/a")


def test_tls_is_verified(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(["openssl", "req", "-x509", *kind, *subject, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Server(tmp_path, tls=tls) as server:
        with pytest.raises(DataError, match=r"TLS with https://127\.0\.0\.1.*SSL_CERT_FILE"):
            served(server, "https")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert served(server, "https").read(7) == DATA[7:]
        server.other_url = clouds.NOWHERE
        with pytest.raises(DataError, match="from https to another scheme"):
            Finder().find(f"{server.url}/moved/a.bin")


@every_store
def test_a_forked_process_and_its_parent_both_go_on(cloud, scheme):
    file = served(cloud, scheme)

    def works():
        assert file.read() == DATA and Finder().find(cloud.uri(scheme, "{a,a}.bin")) == [file, file]

    works()
    child = multiprocessing.get_context("fork").Process(target=works, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    works()


def test_writing_to_the_hub_is_a_commit(cloud, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    write(cloud.uri("hf", "a.idx"), b"index")
    assert (cloud.folder / "a.idx").read_bytes() == b"index"


@pytest.fixture(params=["gs", "az"])
def emulated(request, monkeypatch):
    """An empty bucket in an emulator that others wrote. Azurite is used if `.ci/azurite` has started it."""
    if request.param == "az":
        if not (connection := os.environ.get("DALI_TORCH_TEST_AZURITE")):
            pytest.skip("DALI_TORCH_TEST_AZURITE is not set")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        store_of("az://").connect().mkdir(name := f"test-{time.time_ns()}")
        yield f"az://{name}"
        return
    port = free_port()
    emulator = pytest.importorskip("gcp_storage_emulator.server").create_server("127.0.0.1", port, True, "bucket")
    emulator.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    yield "gs://bucket"
    emulator.stop()


def test_emulators_agree_with_our_server(emulated):
    for name in ("d/a b.bin", "d/e/f.bin", "d/empty"):
        write(f"{emulated}/{name}", DATA * (name != "d/empty"))
    files = Finder().find(f"{emulated}/d/**")
    assert [(file.name, file.size) for file in files] == [("a b.bin", len(DATA)), ("f.bin", len(DATA)), ("empty", 0)]
    assert files[0].read(300, 5) == DATA[300:305] and Finder().find(files[0].uri)[0].read() == DATA
    write(files[0].uri, DATA[:-1])
    store_of(emulated).delete(files[1].uri)
    for file in files[:2]:
        with pytest.raises(Changed):
            file.read(0, 5)
