"""Every error that raylance raises, and which foreign errors are worth another try."""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import quote

import tenacity

from raylance.faults import fault_of

T = TypeVar("T")
FILES_GONE = "a cleanup removed files that were not yet committed"
ROWS_RETURNED = "a restore brought deleted rows back"
VERSION_GONE = "a cleanup removed the version that was being read"
_ATTEMPTS, _FIRST_PAUSE_SECONDS = 6, 0.25
_SPENT = "_raylance_retries_spent"


class RaylanceError(Exception):
    """Base of every error that raylance raises."""


class InvalidInputError(RaylanceError, ValueError):
    """An argument cannot be used. Nothing was written."""


class StorageError(RaylanceError):
    """The table's storage cannot be reached, read or written."""


class UnsupportedTableError(RaylanceError):
    """The table uses a feature that raylance has not shown to be safe. Nothing was written."""


class ConflictError(RaylanceError):
    """Other writers kept interfering. The table's rows and indices are as they left them."""


class StaleRowsError(ConflictError):
    """Others changed the rows that a job rewrote. The job catches this, and rewrites them again."""


class StaleIndexError(ConflictError):
    """Others changed what a job built its index segments from. It builds those again."""


class StaleColumnsError(ConflictError):
    """Others added or rewrote columns of the rows that a job rewrote. It patches those in."""


class CommitFailedError(RaylanceError):
    """A commit was refused, and is certainly not in the table."""


class CommitOutcomeUnknownError(RaylanceError):
    """A commit may or may not be in the table. No file was deleted; run the same call again."""


class InvariantError(RaylanceError):
    """A safety check found wrong work, which was not committed."""


class CancelledError(RaylanceError):
    """The job was stopped before it finished."""


def files_lost(version: int) -> StorageError:
    return StorageError(
        f"A cleanup removed files just as they were committed, so version {version} cannot be read "
        "in full, and the commit cannot be taken back. Restore the version before raylance's last "
        "rewrite or index merge, and repeat the writes since."
    )


def is_transient(error: BaseException) -> bool:
    """Whether the store was only busy or out of reach."""
    return not isinstance(error, RaylanceError) and fault_of(error).is_transient


def is_out_of_space(error: BaseException) -> bool:
    """Whether the error, or one that caused it, is a full disk or a spent quota."""
    return fault_of(error).is_out_of_space


def with_retries(action: Callable[..., T], *args: object) -> T:
    """Run an action that is safe to repeat, backing off while its errors are transient.

    Calls may nest: once an inner one has given up, so do those around it.
    """
    earlier = sys.exception()

    def may_pass(error: BaseException) -> bool:
        return is_transient(error) and not _is_spent(error, earlier)

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_pass),
            wait=tenacity.wait_random_exponential(multiplier=_FIRST_PAUSE_SECONDS, max=15),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )(action, *args)
    except Exception as error:
        mark_spent(error)
        _hide_secrets(error)  # every task ends here, and Ray keeps the errors of tasks
        raise
    except BaseException as error:
        if is_panic(error):
            raise RuntimeError(f"Lance panicked: {describe(error, {})}") from None
        raise


def mark_spent(error: BaseException) -> None:
    """Note on a transient error that it has had all its tries."""
    if is_transient(error):
        vars(error)[_SPENT] = True


def _is_spent(error: BaseException | None, earlier: BaseException | None) -> bool:
    """Whether the error is spent, or came of handling a spent one that is newer than `earlier`."""
    while error is not None and error is not earlier:
        if _SPENT in vars(error):
            return True
        error = error.__context__
    return False


def is_panic(error: BaseException) -> bool:
    """Rust's failures are no `Exception`, and their class cannot be imported."""
    return type(error).__name__ == "PanicException"


# Lance ends each layer of a message with the place in its own source that raised it.
_SOURCE_PLACE = re.compile(r",? (location: )?\S+\.rs:\d+:\d+")
_SECRET_OPTION = re.compile("key|secret|token|password|credential|sas|authorization", re.IGNORECASE)
# For the secrets that we never see, such as those of a machine's role: where S3 quotes a token,
# where a URL is signed, and where it has a password.
_SECRET_PLACE = re.compile(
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
    named = (value for name, value in settings.items() if _SECRET_OPTION.search(name))
    return [value for value in named if len(value) >= _SHORTEST_SECRET]


def describe(error: BaseException, storage_options: Mapping[str, str]) -> str:
    """The error's text for a user, without credentials: a store may quote them in its reply.

    They are also taken out of the error itself and its causes, which a traceback would show.
    """
    remember_secrets(storage_options)
    _hide_secrets(error)
    text = " ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", [])])
    return _SOURCE_PLACE.sub("", _masked(text))


def _hide_secrets(error: BaseException) -> None:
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
    return _SECRET_PLACE.sub(r"\1\2***", text)
