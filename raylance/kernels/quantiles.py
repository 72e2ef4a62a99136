"""Places scalar values: by their quantile in a sample, or in calendar buckets."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylance.kernels.arrays import U64, Array, offsets_of
from raylance.kernels.total_order import has_total_order, total_order_keys

_WIDE = {
    pa.string(): pa.large_string(),
    pa.string_view(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.binary_view(): pa.large_binary(),
}
UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}
_MOST_LABEL_LETTERS = 40


def plain_type(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "storage_type", kind)
    return plain_type(kind.value_type) if pa.types.is_dictionary(kind) else _WIDE.get(kind, kind)


def is_scalar(kind: pa.DataType) -> bool:
    return has_total_order(plain_type(kind))


def plain(values: pa.Array) -> pa.Array:
    """The same values, without their dictionary or extension type."""
    return getattr(values, "storage", values).cast(plain_type(values.type))


def comparable(values: pa.Array) -> pa.Array:
    """Keys that Arrow compares as Lance does the values. Nulls stay null."""
    values = plain(values)
    if not values.null_count:
        return total_order_keys(values)
    is_null = values.is_null().to_numpy(zero_copy_only=False)
    return total_order_keys(values.drop_null()).take(
        pa.array(np.cumsum(~is_null) - 1, mask=is_null)
    )


@dataclass(frozen=True, eq=False)
class Quantiles:
    """Ascending cells: an odd one for each mark, even ones around them, and the last for null."""

    marks: pa.Array
    """Distinct `comparable` keys, ascending."""
    counts: Array
    """How often the sample had each mark, and then null."""

    @staticmethod
    def of(sample: pa.Array) -> "Quantiles":
        """`sample` holds `comparable` keys."""
        marks, counts = pc.value_counts(sample.drop_null()).flatten()
        order = pc.sort_indices(marks)
        return Quantiles(marks.take(order), np.append(counts.take(order), sample.null_count))

    @property
    def size(self) -> int:
        return 2 * len(self.marks) + 2

    def cells(self, keys: pa.Array) -> U64:
        if not len(self.marks):
            cells = keys.is_null().cast(pa.uint64())
        else:
            below = pc.search_sorted(self.marks, keys).cast(pa.int64())
            nearest = pc.min_element_wise(below, len(self.marks) - 1, skip_nulls=False)
            is_mark = pc.equal(self.marks.take(nearest), keys).cast(pa.int64())
            cells = pc.add(pc.multiply(below, 2), is_mark).fill_null(self.size - 1)
        return np.asarray(cells, np.uint64)

    @cached_property
    def places(self) -> Array:
        """For each cell, the share of the sample below its middle."""
        weights = np.zeros(self.size, np.int64)
        weights[1::2] = self.counts
        places: Array = (offsets_of(weights)[:-1] + weights / 2) / (weights.sum() + 1)
        return places


def buckets_of(values: pa.Array, unit: str | None) -> pa.Array:
    """A value that the rows of one bucket share. The calendar is that of the column's time zone."""
    values = plain(values)
    if pa.types.is_floating(values.type):  # NaN has many forms, and they would share a label
        values = values.cast(pa.float64())
        return pc.if_else(pc.is_nan(values), np.nan, values)
    if unit is None:
        return values
    if getattr(values.type, "tz", None):
        values = pc.local_timestamp(values)
    times = values.to_numpy(zero_copy_only=False).astype(f"M8[{UNITS[unit]}]")
    return pa.array(times.view(np.int64), mask=np.isnat(times))


def label_of(bucket: pa.Scalar, unit: str | None) -> str:
    """A short name for one of `buckets_of`."""
    if not bucket.is_valid:
        return "null"
    if unit:
        return str(np.array(bucket.as_py()).view(f"M8[{UNITS[unit]}]"))
    text = repr(bucket.cast(pa.string()).as_py() if _is_time(bucket) else bucket.as_py())
    is_short = len(text) <= _MOST_LABEL_LETTERS
    return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_time(bucket: pa.Scalar) -> bool:
    """Python's own types cannot hold every one of these."""
    return bool(pa.types.is_temporal(bucket.type))


def tally(buckets: pa.Array, rows: Array | None = None) -> tuple[pa.Array, Array]:
    """The distinct buckets, and the rows of each. By default, each element stands for one row."""
    encoded = pc.dictionary_encode(comparable(buckets), null_encoding="encode")
    codes = encoded.indices.to_numpy()
    examples = np.empty(len(encoded.dictionary), np.int64)
    examples[codes] = np.arange(len(codes))
    return buckets.take(examples), np.bincount(codes, rows).astype(np.int64)
