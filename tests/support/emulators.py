"""Azure's and Google's stores on loopback.

Azurite is Microsoft's emulator. None of Google's that installs has the XML API with conditional
puts, which is the one that Lance uses. That API is S3's but for some headers, so moto serves it.
"""

import base64
import contextlib
import hmac
import json
import os
import uuid
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
import stores

AZURITE = Path(__file__).parents[2] / ".venv/node_modules/.bin/azurite-blob"
ACCOUNT_KEYS = {
    account: base64.b64encode(f"the secret key of {account}".encode()).decode()
    for account in ("ann", "bob")
}


def confine():
    """Send a process that was given no endpoint or no credentials to a port that refuses it."""
    nowhere = os.environ["RAY_USAGE_STATS_REPORT_URL"]
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(
        dict.fromkeys(["AZURE_MSI_ENDPOINT", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"], nowhere),
        GCE_METADATA_HOST=nowhere.removeprefix("http://"),
        GCE_METADATA_IP=nowhere.removeprefix("http://"),
    )


@contextlib.contextmanager
def azurite():
    """Yields its endpoint. It checks each request's signature."""
    if not AZURITE.exists():
        pytest.skip("scripts/test.sh installs Azurite only where it finds npm")
    quiet = ["--disableTelemetry", "--silent", "--inMemoryPersistence", "--skipApiVersionCheck"]
    accounts = {"AZURITE_ACCOUNTS": ";".join(map(":".join, ACCOUNT_KEYS.items()))}
    command = [AZURITE, *quiet, "--blobHost", "127.0.0.1", "--blobPort"]
    with stores.server(command, env=os.environ | accounts) as endpoint:
        yield endpoint


def sas_token(account):
    """A shared access signature for everything in the account."""
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2100-01-01", "sv": "2019-12-12"}
    signed = "\n".join(
        [account, *(fields.get(n, "") for n in ["sp", "ss", "srt", "st", "se", "sip", "spr", "sv"])]
    )
    digest = hmac.digest(base64.b64decode(ACCOUNT_KEYS[account]), f"{signed}\n".encode(), "sha256")
    return urlencode(fields | {"sig": base64.b64encode(digest)})


def new_container(endpoint, account="ann"):
    """Return a table's URI, and the options that say where it is but not who asks."""
    name, endpoint = uuid.uuid4().hex, f"{endpoint}/{account}"
    urlopen(Request(f"{endpoint}/{name}?restype=container&{sas_token(account)}", method="PUT"))
    place = {"account_name": account, "endpoint": endpoint, "allow_http": "true"}
    return f"az://{name}/table", place


def service_account_keys(*users):
    """The text of each user's key file. Lance signs its own tokens with it, and asks no server."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import rsa

    pem = formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
    key = rsa.generate_private_key(65537, 2048).private_bytes(*pem).decode()
    fields = {"type": "service_account", "private_key_id": "1", "private_key": key}
    return {user: json.dumps(fields | {"client_email": user}) for user in users}


def google_users(proxy):
    """Whose tokens have come since the last call: a service account's name, or the whole token."""
    tokens = {request.headers["authorization"].split()[-1] for _, request, _ in proxy.requests()}
    proxy.inject(None)
    claims = (base64.urlsafe_b64decode(f"{t.split('.')[1]}==") for t in tokens if "." in t)
    return {json.loads(text)["iss"] for text in claims} | {t for t in tokens if "." not in t}
