"""Caches that are bounded in bytes, since one process may serve calls for months."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

from cachetools import LRUCache, cached
from cachetools.keys import hashkey

P = ParamSpec("P")
R = TypeVar("R")
_ENTRY_BYTES = 4096
"""For a key and the objects around a value."""


def cached_by_bytes(
    limit: int, size_of: Callable[[Any], int], key: Callable[..., Hashable] = hashkey
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like `lru_cache`. A result above the limit is kept alone, or each use would read it again."""
    cache: LRUCache[Hashable, Any] = LRUCache(
        limit, lambda result: min(size_of(result) + _ENTRY_BYTES, limit)
    )
    return cast(Callable[[Callable[P, R]], Callable[P, R]], cached(cache, key, threading.Lock()))
