"""Results of Ray calls, with their own errors."""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from raylance.errors import mark_spent

POLL_SECONDS = 0.2
"""How soon a wait notices that its job was stopped."""


def result_of(reference: Any) -> Any:
    """As `ray.get`, but raising the very error that the task raised."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        mark_spent(cause)  # again, as some classes are pickled without their attributes
        raise cause from error


def still_running(references: list[Any]) -> list[Any]:
    if not references:
        return []
    return list(ray.wait(references, num_returns=len(references), timeout=0, fetch_local=False)[1])


def cancel(references: list[Any]) -> list[Any]:
    """Returns those that had not ended."""
    running = still_running(references)
    for reference in running:
        with suppress(RayError):
            ray.cancel(reference)
    return running
