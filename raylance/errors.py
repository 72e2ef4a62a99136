"""Every error that raylance raises, and which foreign errors are worth another try."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import tenacity

T = TypeVar("T")
FILES_GONE = "a cleanup removed files that were not yet committed"
ROWS_RETURNED = "a restore brought deleted rows back"
VERSION_GONE = "a cleanup removed the version that was being read"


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


# Lance reports every storage failure as text, in an OSError or a ValueError.
_TRANSIENT = re.compile(
    r"slow ?down|throttl|too many requests|service unavailable|internal server error|bad gateway"
    r"|timed out|request ?timeout|gateway timeout|connection (reset|closed|refused|aborted)"
    r"|broken pipe|error sending request|error decoding response body",
    re.IGNORECASE,
)


def is_transient(error: BaseException) -> bool:
    """Whether the store was only busy or out of reach."""
    if isinstance(error, RaylanceError):
        return False
    return isinstance(error, TimeoutError | ConnectionError) or bool(_TRANSIENT.search(str(error)))


def with_retries(action: Callable[..., T], *args: object) -> T:
    """Run an action that is safe to repeat, backing off while its errors are transient."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.25, max=15),
        stop=tenacity.stop_after_attempt(6),
        reraise=True,
    )(action, *args)


# Lance ends each layer of a message with the place in its own source that raised it.
_SOURCE_PLACE = re.compile(r",? (location: )?\S+\.rs:\d+:\d+")
_SECRET_OPTION = re.compile("key|secret|token|password|credential|sas", re.IGNORECASE)


def describe(error: BaseException, storage_options: Mapping[str, str]) -> str:
    """The error's text for a user, without credentials: a store may quote them in its reply."""
    text = " ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", [])])
    for name, value in [*storage_options.items(), *os.environ.items()]:
        if _SECRET_OPTION.search(name) and len(value) >= 6:
            text = text.replace(value, "***")
    return _SOURCE_PLACE.sub("", text)
