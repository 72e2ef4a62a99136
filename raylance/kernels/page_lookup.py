"""Which pages of a BTREE can hold a value, answered from the arrays of its page lookup."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from raylance.kernels.sort_keys import Key, count_below, sort_keys


@dataclass(frozen=True)
class Cut:
    """A place among sorted values: just before, or just after, all those with this key."""

    key: Key
    after: bool

    def position(self, ascending: pa.Array) -> int:
        return count_below(ascending, self.key, or_equal=self.after)

    def follows(self, key: Key) -> bool:
        return bool(key == self.key and self.after) or key < self.key  # type: ignore[operator]


class PageLookup:
    """Pages are numbered in order of value, nulls first. A null `min` or `max` is a null entry."""

    def __init__(self, mins: pa.Array, maxes: pa.Array, null_counts: pa.Array) -> None:
        self.pages = len(mins)
        self.nulls: int = pc.sum(null_counts, min_count=0).as_py()
        self.null_pages = range(mins.null_count)
        self.value_pages = range(maxes.null_count, self.pages)
        self._mins = sort_keys(mins[self.null_pages.stop :])
        self.maxes = sort_keys(maxes[self.value_pages.start :])
        """The last key of each of `value_pages`."""

    def between(self, low: Cut | None, high: Cut | None) -> range:
        """The pages that can hold a value between two cuts. None leaves that end open."""
        first = self.value_pages.start
        stop = self.pages if high is None else self._starting_before(high)
        if low is None:
            return range(first, stop)
        start = max(self._starting_before(low) - 1, first)
        while start < stop and low.follows(self.maxes[start - first].as_py()):
            start += 1
        return range(start, max(start, stop))

    def equal_to(self, key: Key | None) -> range:
        if key is None:
            return self.null_pages
        return self.between(Cut(key, after=False), Cut(key, after=True))

    def any_of(self, values: pa.Array) -> list[int]:
        """The pages that can hold one of these values, which may include nulls."""
        keys = set(sort_keys(values.drop_null()).to_pylist())
        if values.null_count:
            keys.add(None)
        return sorted({page for key in keys for page in self.equal_to(key)})

    def _starting_before(self, cut: Cut) -> int:
        return self.null_pages.stop + cut.position(self._mins)
