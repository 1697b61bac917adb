"""Downloads over HTTP. They go to memory, so a process that is killed in one leaves nothing half-written."""

from __future__ import annotations

import hashlib
import http.client
import io
import ssl
import time
import urllib.error
import urllib.request

from tqdm import tqdm

from dali_torch.environment import number_at_least
from dali_torch.errors import DataError

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
_CHUNK = 1 << 18


class DownloadError(DataError, RuntimeError):
    """A download that failed for good."""


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def without_query(url: str) -> str:
    """The address to show: the query of a signed one is a secret."""
    return url.partition("?")[0]


def download(url: str, md5: str | None, limit: int, advice: str) -> bytes:
    """The bytes at `url`, at most `limit` of them, checked against `md5` if it is given. `advice` ends any error."""
    timeout = number_at_least("DALI_TORCH_DOWNLOAD_TIMEOUT", default=30, least=0.001)
    retries = int(number_at_least("DALI_TORCH_DOWNLOAD_RETRIES", default=5, least=0))
    received = io.BytesIO()
    wrong_md5s = set()
    with tqdm(desc=without_query(url).rpartition("/")[2], unit="B", unit_scale=True, mininterval=1) as progress:
        for attempt in range(retries + 1):
            if attempt:
                time.sleep(min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE))
            if md5 is None:  # Only a checksum can show that two parts came from the same file.
                received = io.BytesIO()
            try:
                _receive(url, received, limit, timeout, progress)
            except (OSError, http.client.HTTPException, _TooLarge) as error:
                cause = str(error)
                if _is_lasting(error):
                    break
                continue
            content = received.getvalue()
            if md5 is None or (found := md5_of(content)) == md5:
                return content
            cause = f"its md5 is {found}, not {md5}"
            if found in wrong_md5s:  # The same bytes twice: the server has another file.
                break
            wrong_md5s.add(found)
            received = io.BytesIO()
    raise DownloadError(f"the download failed at attempt {attempt + 1} ({cause}). {advice}", without_query(url))


class _TooLarge(Exception):
    pass


def _receive(url: str, received: io.BytesIO, limit: int, timeout: float, progress: tqdm) -> None:
    """Adds the rest of the file to `received`, or starts again if the server does not send ranges."""
    headers = {"User-Agent": "dali_torch"}
    if received.tell():
        headers["Range"] = f"bytes={received.tell()}-"
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=timeout) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            received.seek(0)
            received.truncate()
        total = None if response.length is None else received.tell() + response.length
        progress.total = total
        progress.update(received.tell() - progress.n)
        while max(total or 0, received.tell()) <= limit:
            chunk = response.read1(_CHUNK)
            if not chunk:
                break
            progress.update(received.write(chunk))
        else:
            raise _TooLarge(f"the file has more than {limit:,} bytes")
    if total is not None and received.tell() < total:
        raise ConnectionError(f"the connection closed after {received.tell():,} of {total:,} bytes")


def _is_lasting(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return error.code < 500 and error.code not in (408, 429)
    reason = getattr(error, "reason", None)
    return isinstance(error, _TooLarge | http.client.InvalidURL) or isinstance(reason, ssl.SSLCertVerificationError)
