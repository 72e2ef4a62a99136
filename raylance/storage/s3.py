"""S3 settings as Lance reads them, and the requests that Lance has no call for.

The driver merges the settings from the options, its environment and its profile. They travel with
each task, so that every process is the same user at the same endpoint.

A request is signed for the very URL that Lance would use, and follows no redirect. A copy is not
retried, since the caller can always download and upload instead.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPException, HTTPMessage
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import HTTPRedirectHandler, Request, build_opener

from raylance.errors import InvalidInputError, RaylanceError, StorageError
from raylance.runtime.redact import describe
from raylance.storage.credentials import EXPIRY, Options

_KEY_ID, _TOKEN = "aws_access_key_id", "aws_session_token"
KEYS = (_KEY_ID, "aws_secret_access_key", _TOKEN)
_SETTINGS = (
    *KEYS,
    "aws_default_region",
    "aws_disable_tagging",
    "aws_endpoint",
    "aws_endpoint_url_s3",
    "aws_profile",
    "aws_region",
    "aws_request_payer",
    "aws_server_side_encryption",
    "aws_skip_signature",
    "aws_sse_bucket_key_enabled",
    "aws_sse_customer_key_base64",
    "aws_sse_kms_key_id",
    "aws_virtual_hosted_style_request",
)
# Lance takes any of these spellings, and picks at random if it meets two for one setting.
_SPELLINGS = {name.removeprefix("aws_"): name for name in _SETTINGS} | {
    "allow_http": "allow_http",
    "endpoint_url": "aws_endpoint",
    "token": "aws_session_token",
}
_SCOPED = re.compile(r"(base_\d+\.)(.+)")
_MACHINE_ROLES = ("assume-role-with-web-identity", "container-role", "iam-role")
_UNDATED_TOKEN_SECONDS = 120  # other programs rewrite such tokens in the credentials file
# With any other option, such as a proxy or a customer's key, the request would differ from Lance's.
_UNDERSTOOD = {*_SPELLINGS.values(), EXPIRY, "client_max_retries", "timeout"} - {
    "aws_skip_signature",
    "aws_sse_customer_key_base64",
}
_ENCRYPTION_HEADERS = {
    "aws_server_side_encryption": "x-amz-server-side-encryption",
    "aws_sse_kms_key_id": "x-amz-server-side-encryption-aws-kms-key-id",
    "aws_sse_bucket_key_enabled": "x-amz-server-side-encryption-bucket-key-enabled",
}
_TIMEOUT_SECONDS = 30  # Lance's own
_ERROR_CODE = re.compile(rb"<Error\b.*?<Code>([\w.]+)</Code>", re.DOTALL)


def serves(root: str) -> bool:
    return root.startswith("s3://")


def merged_options(*layers: Mapping[str, str]) -> dict[str, str]:
    """Merge the environment and these layers of options, of which later ones win."""
    variables = _respelled(item for item in os.environ.items() if item[0].startswith("AWS_"))
    merged = {name: text for name, text in variables.items() if name in _SPELLINGS.values()}
    for layer in (_respelled(layer.items()) for layer in layers):
        key = merged.get(_KEY_ID)
        if key and (layer.get(_KEY_ID, key) != key or "aws_profile" in layer):
            # Another user: the token of the last one must not go with these keys.
            merged = {name: text for name, text in merged.items() if name not in (*KEYS, EXPIRY)}
        merged |= layer
    is_named = _KEY_ID in merged or "aws_provider_scheme" in merged
    wants_keys = not is_named and not _is_on(merged, "aws_skip_signature")
    if not wants_keys and "aws_profile" not in merged:
        return merged
    try:
        return _with_profile(merged, wants_keys)
    except RaylanceError:
        if wants_keys:
            raise
        del merged["aws_profile"]  # as Lance does: keys that were given need no profile
        return merged


def base_options(own: Mapping[str, str]) -> dict[str, str]:
    """The options of a base that has its own. A token in the environment is not for other keys."""
    merged, named = merged_options(own), _respelled(own.items())
    is_other_user = named.get(_KEY_ID) not in (None, os.environ.get("AWS_ACCESS_KEY_ID"))
    if is_other_user and _TOKEN in merged and _TOKEN not in named:
        merged[_TOKEN] = ""
    return merged


def with_scoped_options(options: dict[str, str]) -> dict[str, str]:
    """Make each `base_<id>.*` option win over the shared one that Lance lays it on.

    Lance would prefer the shared option's longer spelling, and send the shared session token with
    the base's keys. The given spellings stay too, since the base may be no S3 store.
    """
    scopes: dict[str, dict[str, str]] = {}
    for name, text in options.items():
        if match := _SCOPED.fullmatch(name):
            scopes.setdefault(match[1], {})[match[2]] = text
    merged, shared = dict(options), _respelled(options.items())
    for prefix, given in scopes.items():
        own = _respelled(given.items())
        if "aws_profile" in own:
            own = _with_profile(own, wants_keys=_KEY_ID not in own)
        if own.get(_KEY_ID) not in (None, shared.get(_KEY_ID, os.environ.get("AWS_ACCESS_KEY_ID"))):
            own.setdefault(_TOKEN, "")
        if EXPIRY in own:  # all are renewed when the first expires
            merged[EXPIRY] = min(own[EXPIRY], merged.get(EXPIRY, own[EXPIRY]), key=float)
        merged |= {prefix + name: text for name, text in own.items()}
    return merged


def without_foreign_token(options: Options) -> Options:
    """Blank the session token if Lance would send this process's own with another user's keys."""
    if "AWS_SESSION_TOKEN" not in os.environ:
        return options
    settings = _respelled(options)
    key = settings.get(_KEY_ID)
    is_foreign = key and os.environ.get("AWS_ACCESS_KEY_ID", key) != key
    return (*options, (_TOKEN, "")) if is_foreign and _TOKEN not in settings else options


def _respelled(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {_SPELLINGS.get(name.lower().removeprefix("aws_"), name): v for name, v in settings}


def _with_profile(merged: dict[str, str], wants_keys: bool) -> dict[str, str]:
    import botocore.session  # slow to import, and keys that were given need none of it
    from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

    merged = dict(merged)
    session = botocore.session.Session(profile=merged.pop("aws_profile", None) or None)
    try:
        profile = session.get_scoped_config()
        if wants_keys:
            merged |= _profile_keys(session)
    except ProfileNotFound as error:
        raise InvalidInputError(f"There is no AWS profile {session.profile!r}.") from error
    except (BotoCoreError, ClientError, RuntimeError) as error:
        reason = describe(error, merged)
        raise StorageError(f"The AWS profile gave no credentials: {reason}") from error
    # As Lance does: only a named profile gives an endpoint, and AWS's buckets tell their region.
    if session.profile and "endpoint_url" in profile:
        merged.setdefault("aws_endpoint", profile["endpoint_url"])
    if _endpoint_of(merged) and "region" in profile:
        merged.setdefault("aws_region", profile["region"])
    return merged


def _profile_keys(session: Any) -> dict[str, str]:
    """The profile's keys. Empty for a machine's role, which each node renews for itself."""
    chain = session.get_component("credential_provider")
    for role in _MACHINE_ROLES:
        chain.remove(role)
    if (credentials := session.get_credentials()) is None:
        return {}
    frozen = credentials.get_frozen_credentials()
    keys = {name: text for name, text in zip(KEYS, frozen[:3], strict=True) if text}
    if expiry := getattr(credentials, "_expiry_time", None):
        keys[EXPIRY] = str(int(expiry.timestamp() * 1000))
    elif frozen.token:
        keys[EXPIRY] = str(int((time.time() + _UNDATED_TOKEN_SECONDS) * 1000))
    return keys


def _endpoint_of(settings: Mapping[str, str]) -> str | None:
    return settings.get("aws_endpoint_url_s3") or settings.get("aws_endpoint")


def _is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "on", "yes", "y")


@dataclass
class _Bucket:
    copies: bool | None = None
    """Whether its server has made every copy so far. None before the first."""
    first_copy: threading.Lock = field(default_factory=threading.Lock)


_buckets: dict[str, _Bucket] = {}


def copy_object(options: Options, source: str, target: str) -> bool:
    """Have the server copy an object, and say if it did. After a failure, a bucket is skipped."""
    if not (url := bucket_url(options, target)):
        return False
    bucket, request = _buckets.setdefault(url, _Bucket()), (options, source, target)
    with bucket.first_copy:  # the other threads wait for its outcome
        if bucket.copies is None:
            bucket.copies = _copy(*request)
            return bucket.copies
    if bucket.copies and _copy(*request):
        return True
    bucket.copies = False
    return False


def _copy(options: Options, source: str, target: str) -> bool:
    try:
        headers = encryption_headers(options) | copy_headers(source)
        return b"<CopyObjectResult" in send(options, "PUT", target, headers=headers)[1]
    except Exception as error:
        reason = describe(error, dict(options))
        logging.getLogger("raylance").info("The store made no server-side copy: %s", reason)
        return False


def encryption_headers(options: Options) -> dict[str, str]:
    """The headers for a request that creates an object."""
    return {_ENCRYPTION_HEADERS[n]: text for n, text in options if n in _ENCRYPTION_HEADERS}


def copy_headers(source: str) -> dict[str, str]:
    return {"x-amz-copy-source": quote(source.removeprefix("s3://"))}


def split_address(address: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return bucket, key


def bucket_url(options: Options, address: str) -> str | None:
    """The bucket's URL. None where only Lance can ask: in an unnamed region, or S3 Express."""
    settings, (bucket, _) = dict(options), split_address(address)
    if not serves(address) or not settings.keys() <= _UNDERSTOOD:
        return None
    is_virtual = _is_on(settings, "aws_virtual_hosted_style_request")
    if endpoint := _endpoint_of(settings):
        return endpoint.rstrip("/") + ("" if is_virtual else f"/{bucket}")
    if "aws_region" not in settings or bucket.endswith("--x-s3"):
        return None
    host = f"s3.{settings['aws_region']}.amazonaws.com"
    return f"https://{bucket}.{host}" if is_virtual else f"https://{host}/{bucket}"


class RefusedError(OSError):
    """The store answered with an error, or only Lance has the credentials to ask it."""

    response: dict[str, Any]
    """In botocore's form, which `fault_of` reads."""


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def send(
    options: Options,
    method: str,
    address: str,
    query: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    body: bytes | IO[bytes] | None = None,
) -> tuple[HTTPMessage, bytes]:
    """Make one request, to a bucket that has a `bucket_url`, and return the reply."""
    url = f"{bucket_url(options, address)}/{quote(split_address(address)[1])}"
    url += f"?{urlencode(query, quote_via=quote)}" if query else ""
    request = _signed(dict(options), method, url, dict(headers or {}), body)
    try:  # like Lance, urllib heeds SSL_CERT_FILE and the proxy variables
        try:
            reply = build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS)
        except HTTPError as refusal:
            reply = refusal
        with reply:
            content = reply.read()
    except (OSError, HTTPException) as error:
        raise ConnectionError(f"{method} {address} got no reply: {error}") from error
    found = _ERROR_CODE.search(content)  # a failure may come with status 200
    if reply.status < 300 and not found:
        return reply.headers, content
    code = found and found[1].decode()
    failure = RefusedError(
        f"The store answered {method} {address} with {reply.status} {code or ''}"
    )
    failure.response = {"ResponseMetadata": {"HTTPStatusCode": reply.status}}
    failure.response["Error"] = {"Code": code}
    raise failure


def _signed(
    settings: Mapping[str, str],
    method: str,
    url: str,
    headers: dict[str, str],
    body: bytes | IO[bytes] | None,
) -> Request:
    from botocore.auth import S3SigV4Auth  # slow to import, and most jobs never get here
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    if body is not None:  # urllib would call it a form
        headers["content-type"] = "application/octet-stream"
    if _is_on(settings, "aws_request_payer"):
        headers["x-amz-request-payer"] = "requester"
    keys = [settings.get(name) or None for name in KEYS]
    credentials = Credentials(*keys) if keys[0] else _machine_role()
    region = settings.get("aws_region") or settings.get("aws_default_region") or "us-east-1"
    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
    return Request(url, body, dict(request.headers), method=method)


@cache
def _machine_role() -> Any:
    import botocore.session

    if (credentials := botocore.session.Session().get_credentials()) is None:
        raise RefusedError("No credentials were found to sign a request with.")
    return credentials
