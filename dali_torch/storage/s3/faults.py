"""What a failed S3 request means: whether to try again, and what to tell the user.

Messages hold an error's code or class and never its text, which can quote a session token or a password.
"""

from __future__ import annotations

import http.client
import re
import socket
import ssl

import urllib3.exceptions
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from dali_torch.storage.errors import Changed, Denied, NotFound, StoreFault, Unsupported
from dali_torch.storage.requests import Fault, is_transient

FAULTS = (
    boto.ClientError,
    boto.BotoCoreError,
    ResponseParserError,
    OSError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
)

# A reply to HEAD has no body, so there an expired token is a bare 400.
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired", "400"}
_BUSY = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidClientTokenId"}
_WRONG_REGION = {"PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "301"}
_STALLED = (TimeoutError, boto.ReadTimeoutError, urllib3.exceptions.ReadTimeoutError)
_UNREACHABLE = (boto.ConnectionError, ConnectionRefusedError, socket.gaierror)
_BROKEN = (boto.HTTPClientError, boto.IncompleteReadError)
_NO_CREDENTIALS = (boto.CredentialRetrievalError, boto.MetadataRetrievalError, boto.NoCredentialsError)
_CHECK_ENDPOINT = "Check AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL and the network."


def diagnose(error: Exception, server: str = "the source of credentials", anonymous: bool = False) -> Fault:
    """`server` is the endpoint. There is none yet while a client is being made."""
    name = type(error).__name__
    if isinstance(error, boto.ClientError):
        return _refusal(error, server, anonymous)
    if isinstance(error, boto.SSLError | ssl.SSLError):
        cause = f"TLS with {server} failed. Check its scheme, and set AWS_CA_BUNDLE if its certificate is private."
        return Fault(cause, transient=True, unreachable=True)
    if isinstance(error, _UNREACHABLE):
        return Fault(f"{server} cannot be reached ({name}). {_CHECK_ENDPOINT}", transient=True, unreachable=True)
    if isinstance(error, _STALLED):
        return Fault(f"{server} stalled. Check the network, or raise DALI_TORCH_S3_TIMEOUT.", transient=True)
    if isinstance(error, boto.ParamValidationError):
        return Fault("S3 does not allow this bucket name or key. Write s3://bucket/key.")
    if isinstance(error, ResponseParserError):
        return Fault(f"{server} does not answer as S3 does. {_CHECK_ENDPOINT}", transient=True, unreachable=True)
    if isinstance(error, boto.BotoCoreError) and not isinstance(error, _BROKEN):
        cause = f"the AWS settings do not work ({name}). Check the profile, credentials, endpoint and CA bundle."
        return Fault(cause, transient=isinstance(error, _NO_CREDENTIALS), unreachable=True)
    return Fault(f"the reply from {server} was cut short ({name}). {_CHECK_ENDPOINT}", transient=True)


def _refusal(error: boto.ClientError, server: str, anonymous: bool) -> Fault:
    metadata = error.response.get("ResponseMetadata", {})
    status = metadata.get("HTTPStatusCode", 0)
    code = str(error.response.get("Error", {}).get("Code") or status)
    code = code if re.fullmatch(r"[\w.]{1,64}", code) else str(status)
    answer = f"{server} answered {status}" + ("" if code == str(status) else f" {code}")
    if code in _EXPIRED:
        return Fault(f"{answer}: the credentials seem to have expired. Renew them.", transient=True, expired=True)
    if is_transient(status) or code in _BUSY:
        return Fault(f"{answer}: it is failing or overloaded. Try again later.", transient=True)
    if status in (412, 416):
        return Fault(answer, Changed)
    if code in _WRONG_REGION:
        region = metadata.get("HTTPHeaders", {}).get("x-amz-bucket-region", "the bucket's region")
        return Fault(f"{answer}: the bucket is in another region. Set AWS_DEFAULT_REGION to {region}.")
    if code in _BAD_KEYS:
        return Fault(f"{answer}: the credentials are wrong, or are meant for another endpoint. Check both.")
    if code == "RequestTimeTooSkewed":
        return Fault(f"{answer}: this machine's clock is wrong. Set it.")
    if code == "InvalidObjectState":
        return Fault(f"{answer}: the object is archived. Restore it.")
    if status in (401, 403):
        needed = "s3:ListBucket" if error.operation_name == "ListObjectsV2" else "s3:GetObject"
        paying = "For a requester-pays bucket, agree to pay with DALI_TORCH_S3_REQUESTER_PAYS=1."
        signed = f"Check that the credentials have {needed}. {paying}"
        advice = "No credentials were found: set some." if anonymous else signed
        return Fault(f"{answer}: access is denied, as it also is to a missing key. {advice}", Denied)
    if status == 404:
        missing = "bucket" if code == "NoSuchBucket" or error.operation_name == "ListObjectsV2" else "object"
        return Fault(f"{answer}: there is no such {missing}. Check the name and the endpoint.", NotFound)
    kind = Unsupported if code == "InvalidRequest" else StoreFault
    return Fault(f"{answer}, which an S3 server should not. {_CHECK_ENDPOINT}", kind)
