"""Keeps credentials out of error messages and tracebacks."""

import os
import re
from collections import deque
from collections.abc import Mapping
from urllib.parse import quote

from raylance.format.faults import without_source_locations

# Google's application credentials are a path, and Azure's credential type is a plain word.
_SECRET_OPTION = re.compile(
    "key|secret|token|password|(?<!application_)credential(?!_type)|sas|authorization",
    re.IGNORECASE,
)
_KEY_FILE_TEXT = re.compile('"(private_key|refresh_token)"')  # in place of a path
# For the secrets that we never see, such as those of a machine's role: where S3 quotes a token,
# where a URL is signed, and where it has a password.
_SECRET_IN_TEXT = re.compile(
    r"(<Token-\d+>|x-amz-security-token[:=]|[?&](?:sig|x-(?:amz|goog)-signature)=)[^\s<&]+"
    r"|(://)[^\s/:]*:[^\s/]+(?=@)",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
_secrets: deque[str] = deque(maxlen=1024)


def remember_secrets(storage_options: Mapping[str, str]) -> None:
    """Have this process keep the credentials among these options out of its errors."""
    _secrets.extend(set(_secrets_in(storage_options)).difference(_secrets.copy()))


def _secrets_in(settings: Mapping[str, str]) -> list[str]:
    return [
        value
        for name, value in settings.items()
        if len(value) >= _SHORTEST_SECRET
        and (_SECRET_OPTION.search(name) or _KEY_FILE_TEXT.search(value))
    ]


def describe(error: BaseException, storage_options: Mapping[str, str]) -> str:
    """Return the error's text for a user, without the credentials that a store may quote.

    They are also taken out of the error itself and its causes, which a traceback would show.
    """
    remember_secrets(storage_options)
    hide_secrets(error)
    text = " ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", [])])
    return without_source_locations(_masked(text))


def hide_secrets(error: BaseException) -> None:
    """Mask the credentials in an error and its causes, in place."""
    chain = [error]
    for link in chain:
        link.args = tuple(map(_masked_if_text, link.args))
        if isinstance(link, OSError) and link.strerror:
            link.strerror = _masked(link.strerror)
        vars(link).update({name: _masked_if_text(value) for name, value in vars(link).items()})
        chain.extend(e for e in (link.__cause__, link.__context__) if e and e not in chain)


def _masked_if_text(value: object) -> object:
    return _masked(value) if isinstance(value, str) else value


def _masked(text: str) -> str:
    for secret in sorted({*_secrets.copy(), *_secrets_in(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return _SECRET_IN_TEXT.sub(r"\1\2***", text)
