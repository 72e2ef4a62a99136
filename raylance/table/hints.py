"""Reads the values that raylance keeps in the table's config, which anybody can edit."""

import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T", bound=Any)


def decode_hint(text: str, kind: type[T]) -> T | None:
    """The dataclass that this JSON describes, or None. Fields that it lacks are passed over."""
    try:
        saved = json.loads(text)  # which, unlike msgspec, reads the NaN that `json` writes
        hint = msgspec.convert(saved, kind)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    known = kind.__dataclass_fields__.keys()
    # An unknown name beside a missing one may be that one, misspelt, so its default would be wrong.
    return hint if saved.keys() <= known or saved.keys() >= known else None
