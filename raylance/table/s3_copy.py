"""Server-side copies within S3, which Lance has no call for.

A copy is one signed request to the very URL that Lance would upload to. It is not retried and
follows no redirect, since the caller can always download and upload instead.
"""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

from raylance.errors import describe
from raylance.table import s3
from raylance.table.lease import EXPIRY, Options

# With any other option, such as a proxy or a customer's key, the request would differ from Lance's.
_UNDERSTOOD = {*s3.SPELLINGS.values(), EXPIRY, "client_max_retries", "timeout"} - {
    "aws_skip_signature",
    "aws_sse_customer_key_base64",
}
_ENCRYPTION_HEADERS = {
    "aws_server_side_encryption": "x-amz-server-side-encryption",
    "aws_sse_kms_key_id": "x-amz-server-side-encryption-aws-kms-key-id",
    "aws_sse_bucket_key_enabled": "x-amz-server-side-encryption-bucket-key-enabled",
}
_TIMEOUT_SECONDS = 30  # Lance's own


@dataclass
class _Bucket:
    copies: bool | None = None
    """Whether its server has made every copy so far. None before the first."""
    first_copy: threading.Lock = field(default_factory=threading.Lock)


_buckets: dict[str, _Bucket] = {}


def copy_object(options: Options, source: str, target: str) -> bool:
    """Whether the server made the copy. After a failure, this process asks no more of a bucket."""
    settings = dict(options)
    name, _, key = target.removeprefix("s3://").partition("/")
    if not settings.keys() <= _UNDERSTOOD or not (url := _bucket_url(settings, name)):
        return False
    bucket = _buckets.setdefault(url, _Bucket())
    request = settings, source.removeprefix("s3://"), f"{url}/{quote(key)}"
    with bucket.first_copy:  # the other threads wait for its outcome
        if bucket.copies is None:
            bucket.copies = _copy(*request)
            return bucket.copies
    if bucket.copies and _copy(*request):
        return True
    bucket.copies = False
    return False


def _bucket_url(settings: Mapping[str, str], bucket: str) -> str | None:
    """None where only Lance knows the host: in an unnamed region, or for S3 Express."""
    is_virtual = s3.is_on(settings, "aws_virtual_hosted_style_request")
    if endpoint := s3.endpoint_of(settings):
        return endpoint.rstrip("/") + ("" if is_virtual else f"/{bucket}")
    if "aws_region" not in settings or bucket.endswith("--x-s3"):
        return None
    host = f"s3.{settings['aws_region']}.amazonaws.com"
    return f"https://{bucket}.{host}" if is_virtual else f"https://{host}/{bucket}"


def _copy(settings: Mapping[str, str], source: str, url: str) -> bool:
    try:  # like Lance, urllib heeds SSL_CERT_FILE and the proxy variables
        with urlopen(_signed(settings, source, url), timeout=_TIMEOUT_SECONDS) as reply:
            return b"<CopyObjectResult" in reply.read()  # a failure may come with status 200
    except Exception as error:
        reason = describe(error, settings)
        logging.getLogger("raylance").info("The store made no server-side copy: %s", reason)
        return False


def _signed(settings: Mapping[str, str], source: str, url: str) -> Request:
    from botocore.auth import S3SigV4Auth  # slow to import, and most jobs never get here
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    headers = {header: settings[n] for n, header in _ENCRYPTION_HEADERS.items() if n in settings}
    headers["x-amz-copy-source"] = quote(source)
    if s3.is_on(settings, "aws_request_payer"):
        headers["x-amz-request-payer"] = "requester"
    keys = [settings.get(name) or None for name in s3.KEYS]
    credentials = Credentials(*keys) if keys[0] else _machine_role()
    region = settings.get("aws_region") or settings.get("aws_default_region") or "us-east-1"
    request = AWSRequest("PUT", url, headers)
    S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
    return Request(url, headers=dict(request.headers), method="PUT")


@cache
def _machine_role() -> Any:
    import botocore.session

    return botocore.session.Session().get_credentials()
