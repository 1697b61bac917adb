import datetime
import ipaddress
import logging
import multiprocessing
import os
import random
import ssl
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dali_torch.errors import DataError
from dali_torch.storage import requests
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder
from dali_torch.storage.s3 import client as s3_client
from dali_torch.storage.s3 import store as s3
from tests.s3 import ACCESS_KEY, SECRET_KEY, free_port, proxy_process
from tests.s3_proxy import TRANSIENT_FAULTS, Proxy

pytestmark = pytest.mark.s3

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    """Ports are used again, so an earlier test's server could pass for this one's."""
    monkeypatch.setattr(s3, "_reached", set())
    monkeypatch.setattr(s3_client, "_client", None)


@pytest.fixture
def file(bucket, proxy):
    file = Finder().get(bucket.put("a", DATA))
    proxy.reset()
    return file


@pytest.fixture
def no_credentials(file, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def write_certificate(path):
    """A self-signed certificate for loopback, with its key."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return str(path)


def everything_in(error):
    """The text of an error and of all that it refers to, shown or suppressed."""
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + (everything_in(error.__context__) if error.__context__ else "")


def test_boto3_is_imported_on_first_use():
    code = "import sys, dali_torch.storage.paths, dali_torch.cache.blocks; sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_range_is_one_request_on_a_kept_connection(file, proxy):
    assert file.read(5, 0) == b""
    assert file.read(5, 100) == DATA[5:105]
    connections = proxy.connections
    assert file.read(1000, 100_000) == DATA[1000:101_000]
    assert (proxy.count(), proxy.bytes(), proxy.connections) == (2, 100_100, connections)


def test_an_object_is_signed_once_for_its_ranges_until_that_is_refused_or_old(file, proxy, monkeypatch):
    signings = []
    s3_client.current().api.meta.events.register("before-sign.s3", lambda **_: signings.append(1))
    assert [file.read(at, 10) for at in (0, 50, 7)] == [DATA[at : at + 10] for at in (0, 50, 7)]
    assert len(signings) == 1
    monkeypatch.setattr(s3_client, "_SIGNED_SECONDS", 0)
    proxy.inject("denied")
    assert file.read(3, 10) == file.read(3, 10) == DATA[3:13]
    assert (len(signings), proxy.count()) == (3, 6)


@pytest.mark.parametrize("fault", [*TRANSIENT_FAULTS, "trickle"])
def test_transient_faults(file, proxy, monkeypatch, fault):
    if fault in ("stall", "trickle"):
        monkeypatch.setenv("DALI_TORCH_S3_TIMEOUT", "0.3")
    rule = proxy.inject(fault, 2)
    assert file.read(1000, 150_000) == DATA[1000:151_000]
    assert rule.fired == 2


@pytest.mark.parametrize("method", ["LIST", "HEAD"])
def test_faults_while_finding(file, bucket, proxy, method):
    faults = ["500", "503", "expired"] + (["reset", "short"] if method == "LIST" else [])
    rules = [proxy.inject(fault, method=method) for fault in faults]
    assert Finder().find(bucket.uri() if method == "LIST" else file.uri) == [file]
    assert all(rule.fired for rule in rules)


@pytest.mark.parametrize(("fault", "cause"), [("503", "503 SlowDown.*overloaded"), ("short", "cut short")])
def test_retries_are_bounded(file, proxy, fault, cause):
    proxy.inject(fault, None)
    with pytest.raises(DataError, match=f"{file.uri}: after 10 attempts.*{cause}"):
        file.read()
    assert proxy.count() == 10


def test_pauses_grow_to_a_bound(file, proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 1)
    monkeypatch.setattr("dali_torch.storage.stop.Stop.pause", lambda _, seconds=0: seconds and pauses.append(seconds))
    proxy.inject("503", 7)
    assert file.read() == DATA
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, [1, 2, 4, 8, 8, 8], strict=True))


def test_threads_with_faults_and_closed_connections(file, proxy):
    offsets = range(0, 64_000, 1000)
    rule = proxy.inject("reset", 8, every=5)
    with ThreadPoolExecutor(64) as pool:
        assert b"".join(pool.map(lambda offset: file.read(offset, 1000), offsets)) == DATA[:64_000]
    assert rule.fired == 8
    proxy.hang_up()
    assert file.read() == DATA


def test_a_forked_process_has_its_own_connections(file, proxy):
    file.read()
    connections = proxy.connections
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(file.read() != DATA))
    with s3_client._lock:  # as another thread may hold it at the fork
        child.start()
    child.join()
    assert file.read() == DATA
    assert (child.exitcode, proxy.connections) == (0, connections + 1)


def test_server_that_ignores_ranges(file, bucket, proxy, no_credentials):
    bucket.make_public()  # a signature would cover the header that is dropped
    rule = proxy.inject("ignore-range", None)
    for offset in (0, 1, 150_000):
        assert file.read(offset, 100) == DATA[offset : offset + 100]
    assert rule.fired == 3


def test_replaced_object(file, bucket, proxy):
    bucket.put("a", DATA[::-1])
    with pytest.raises(DataError, match=f"{file.uri}: it was replaced"):
        file.read(0, 10)
    assert proxy.bytes() < 2000


def test_replaced_object_on_a_server_that_ignores_conditions(file, bucket, proxy, no_credentials):
    bucket.make_public()  # a signature would cover the header that is dropped
    proxy.inject("ignore-if-match", None)
    bucket.put("a", DATA[::-1])
    with pytest.raises(DataError, match="it was replaced"):
        file.read(0, 10)
    assert proxy.count() == 1


def test_missing_object_and_bucket(file, bucket):
    bucket.delete("a")
    with pytest.raises(DataError, match=f"{file.uri}: .*(no such object|deleted)"):  # 404 or 412, by store
        file.read()
    with pytest.raises(FileNotFoundError, match=f"{file.uri}: .*404.*no such object"):
        File(file.uri, file.size, version="").read()
    with pytest.raises(FileNotFoundError, match=r"s3://not-there/.*no such bucket"):
        Finder().find("s3://not-there/a*")
    with pytest.raises(DataError, match="does not allow this bucket name"):
        Finder().find("s3://not a bucket/a")


def test_forbidden_object(file, proxy):
    proxy.inject("denied", None)
    with pytest.raises(DataError, match=f"{file.uri}: .*403 AccessDenied.*s3:GetObject"):
        file.read()
    assert proxy.count() == 1


def test_bucket_in_another_region(file, proxy):
    rule = proxy.inject("moved", None, match="/us-east-1/")
    assert file.read() == file.read() == DATA
    assert rule.fired == 1


def test_a_requester_pays_bucket(file, bucket, proxy, monkeypatch):
    proxy.inject("denied", method="GET")
    with pytest.raises(DataError, match="DALI_TORCH_S3_REQUESTER_PAYS=1"):
        file.read()
    for setting in ("0", "1"):
        monkeypatch.setenv("DALI_TORCH_S3_REQUESTER_PAYS", setting)
        proxy.reset()
        paid = proxy.inject("ignore-if-match", None, method=None, match="x-amz-request-payer: requester", every=100)
        assert Finder().find(bucket.uri()) == [Finder().get(file.uri)] and file.read() == DATA
        assert (proxy.count(), paid.seen) == (3, 3 * int(setting))


@pytest.mark.parametrize("path", ["d/train-*", "d/train@1", "d*/train*"])
def test_a_bucket_that_lists_only_whole_folders(bucket, proxy, path):
    uri = bucket.put("d/train-00000-of-00001", b"")
    bucket.put("d/val", b"")
    rules = [proxy.inject("invalid", None, method="LIST", match=text) for text in ("prefix=d/train", "prefix=d&")]
    assert [file.uri for file in Finder().find(bucket.uri(path))] == [uri]
    assert any(rule.fired for rule in rules)


@pytest.mark.parametrize("size", [10, 9 << 20], ids=["whole", "in parts"])
def test_uploads_have_no_checksum_headers(bucket, monkeypatch, size):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", bucket.endpoint)
    headers = []
    s3_client.current().api.meta.events.register("before-send.s3", lambda request, **_: headers.extend(request.headers))
    with s3.S3().writing(bucket.uri("a")) as path:
        path.write_bytes(bytes(size))
    assert Finder().get(bucket.uri("a")).size == size
    assert headers and not [name for name in headers if "checksum" in name.lower() or "trailer" in name.lower()]


@pytest.mark.parametrize(("found_before", "failures"), [(True, 1), (True, 6), (False, 2)])
def test_look_ups_of_credentials_that_find_nothing(file, proxy, monkeypatch, found_before, failures):
    def look_up(session, real=boto3.Session.get_credentials):
        left.append(left[-1] - 1)
        return None if left[-1] >= 0 else real(session)

    left = [failures]
    monkeypatch.setattr(boto3.Session, "get_credentials", look_up)
    if found_before:
        proxy.inject("expired")
    else:
        monkeypatch.setattr(s3_client, "_client", None)
    assert file.read() == DATA and left[-1] == -1


def test_region_that_cannot_be_followed(file, proxy):
    proxy.inject("moved", None)
    with pytest.raises(DataError, match=r"another region.*eu-west-1"):
        file.read()


@pytest.mark.parametrize("before", ["expired", "absent"])
def test_credentials_are_read_again(file, proxy, tmp_path, monkeypatch, no_credentials, before):
    path = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    if before == "expired":
        path.write_text("[default]\naws_access_key_id=outdated\naws_secret_access_key=x\n")
    assert s3_client.current().anonymous == (before == "absent")
    path.write_text(f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    rule = proxy.inject("expired", None, match="outdated")
    assert file.read() == DATA
    assert rule.fired == (before == "expired")


def test_public_bucket_without_credentials(file, bucket, proxy, no_credentials):
    proxy.inject("bad-key", None, method=None, match="Credential")
    with pytest.raises(DataError, match="No credentials were found"):
        file.read()
    bucket.make_public()
    assert [found.read() for found in Finder().find(bucket.uri())] == [DATA]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_ENDPOINT_URL_S3", "http://me:hunter2@127.0.0.1:{port}", r"3 attempts, http://127.0.0.1:\d+ cannot be"),
        ("AWS_ENDPOINT_URL_S3", "me:hunter2@127.0.0.1", "AWS settings do not work"),
        ("AWS_PROFILE", "absent", "ProfileNotFound"),
    ],
)
def test_wrong_settings(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value.format(port=free_port()))
    for action in (File("s3://bucket/a", 1, "v").read, lambda: Finder().find("s3://bucket/a")):
        with pytest.raises(DataError, match=f"s3://bucket/a: .*{cause}") as caught:
            action()
        assert "hunter2" not in everything_in(caught.value)


def test_tls(file, bucket, monkeypatch, tmp_path):
    certificate, context = write_certificate(tmp_path / "own.pem"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    secure = Proxy(bucket.endpoint)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    with secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", secure.url.replace("http", "https"))
        with pytest.raises(DataError, match=r"TLS with https://127\.0\.0\.1.*AWS_CA_BUNDLE"):
            file.read()
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        rule = secure.inject("short")
        assert [file.read(), file.read(7)] == [DATA, DATA[7:]]
        assert (rule.fired, secure.count(), secure.connections) == (1, 3, 2)


@pytest.mark.parametrize("fault", ["expired", "denied", "500"])
def test_no_secret_in_errors_or_logs(file, proxy, monkeypatch, caplog, fault):
    token = "hunter2"
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    monkeypatch.setenv("DALI_TORCH_S3_ATTEMPTS", "2")
    caplog.set_level(logging.INFO, "botocore")  # at DEBUG, botocore itself logs what it signs
    caplog.set_level(logging.DEBUG)
    proxy.inject(fault, None)
    with pytest.raises(DataError) as caught:
        file.read()
    text = everything_in(caught.value) + caplog.text
    assert not [secret for secret in (token, SECRET_KEY, "Signature") if secret in text]


def test_bad_timeout(monkeypatch):
    monkeypatch.setenv("DALI_TORCH_S3_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="DALI_TORCH_S3_TIMEOUT must be a positive number"):
        File("s3://bucket/a", 1, "v").read()


def test_proxy_as_a_process(file, bucket, monkeypatch):
    with proxy_process(bucket.endpoint, delay=0.001) as process:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", process.url)
        assert file.read(0, 10) == DATA[:10]
        assert process.counts() == ({("GET", f"{bucket.name}/a"): 1}, {("GET", f"{bucket.name}/a"): 10})
