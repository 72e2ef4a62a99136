"""Finds the columns that follow the row order, and what a filter on them costs now and after."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylance.health.io_cost import Files, as_cost
from raylance.health.topk_cost import Order
from raylance.jobs.sort_order.spec import ScalarSortField, VectorSortField
from raylance.kernels.arrays import Array
from raylance.kernels.locality import least_ordered_rows
from raylance.kernels.quantiles import (
    Quantiles,
    buckets_of,
    comparable,
    is_scalar,
    plain_type,
    tally,
)
from raylance.report import Cost, FilterForecast
from raylance.table.snapshot import Snapshot

_ROWS, _SCREENED_PAIRS = 128, 4
_MOST_COLUMNS = 16  # that are sampled for their type or index, and again for how they screened
_MOST_VALUE_BYTES = 256  # nobody filters on a range of longer values
_FOLLOWS_BELOW = 0.35
_MEDIAN_GAP_IN_A_SPAN = 1 - 0.5**0.5  # between two points drawn evenly from it
_LEAST_SHARE = 0.01
_MOST_SIMULATED_ROWS = 1 << 16
_FIRST_MATCH = 0.38  # a place in the table that is unlikely to be the edge of a fragment


@dataclass(frozen=True, eq=False)
class Column:
    field: int
    values: pa.Array
    """Of evenly spaced rows, in the table's order."""

    @cached_property
    def _places(self) -> Array:
        keys = comparable(self.values)
        scale = Quantiles.of(keys)
        return scale.places.take(scale.cells(keys).view(np.int64))

    def disorder(self, stride: int = 1) -> float:
        """How much neighbours differ, against any two rows: near 0 in order, and 1 at random."""
        apart = np.abs(self._places[:, None] - self._places).mean()
        return float(np.abs(np.diff(self._places))[::stride].mean() / apart) if apart else 1.0

    @cached_property
    def follows_order(self) -> bool:
        return self.disorder() < _FOLLOWS_BELOW

    @property
    def looseness(self) -> float:
        """The share of the table over which rows of like values are mixed with others."""
        step = np.median(np.abs(np.diff(self._places)))
        return float(max(step - 1 / len(self.values), 0) / _MEDIAN_GAP_IN_A_SPAN)

    def count(self, unit: str | None = None) -> int:
        """An estimate of the column's distinct values, or of its buckets under a calendar unit."""
        buckets, rows = tally(buckets_of(self.values, unit))
        single, double = int(np.count_nonzero(rows == 1)), int(np.count_nonzero(rows == 2))
        estimate = len(rows) + single * (single - 1) // (2 * double + 2)  # Chao's
        if unit and buckets.null_count < len(buckets):
            span = pc.max(buckets).as_py() - pc.min(buckets).as_py() + 1 + buckets.null_count
            return min(estimate, int(span))
        return estimate


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(plain_type(kind)) or pa.types.is_date(plain_type(kind)))


def sample_columns(
    snapshot: Snapshot, files: Files, needed: Sequence[int], indexed: Collection[int]
) -> dict[int, Column]:
    """The `needed` fields and those that may follow the order, the likeliest in a filter first.

    Every column costs 8 values, and only a few dozen cost more.
    """
    rows, widths = snapshot.live_rows(snapshot.fragment_ids), files.row_bytes_by_field()
    kinds = {id_: field.arrow.type for id_, field in snapshot.fields.items()}
    for id_, field in snapshot.fields.items():
        for item in () if pa.types.is_struct(field.arrow.type) else field.family - {id_}:
            kinds.pop(item, None)  # it lies in a list
    scalars = [i for i, kind in kinds.items() if is_scalar(kind) and widths[i] <= _MOST_VALUE_BYTES]
    scalars.sort(key=lambda id_: (id_ not in indexed, not is_time(kinds[id_])))
    likely, others = scalars[:_MOST_COLUMNS], scalars[_MOST_COLUMNS:]
    offsets = np.linspace(0, rows - 1, min(_ROWS, rows)).astype(np.int64)
    firsts = np.linspace(0, len(offsets) - 2, _SCREENED_PAIRS).astype(np.int64)
    screened = _take(snapshot, others, offsets.take(np.ravel([firsts, firsts + 1], order="F")))
    ranked = sorted((column.disorder(stride=2), column.field) for column in screened)
    passed = [id_ for disorder, id_ in ranked[:_MOST_COLUMNS] if disorder < 2 * _FOLLOWS_BELOW]
    chosen = list(dict.fromkeys([*likely, *passed, *needed]))
    return {column.field: column for column in _take(snapshot, chosen, offsets)}


def _take(snapshot: Snapshot, fields: list[int], offsets: Array) -> list[Column]:
    if not fields:
        return []
    taken = snapshot.dataset.take(offsets.tolist(), [snapshot.field_paths[id_] for id_ in fields])
    columns = []
    for id_ in fields:
        top, *below = snapshot.fields[id_].names
        values = pc.struct_field(taken[top], below) if below else taken[top]
        columns.append(Column(id_, values.combine_chunks()))
    return columns


def predict_filter(
    snapshot: Snapshot, files: Files, after: Order, columns: Mapping[int, Column], field: int
) -> FilterForecast:
    """For a hundredth of the rows, or for one value if that has more."""
    rows, column = snapshot.live_rows(snapshot.fragment_ids), columns[field]
    share = max(_LEAST_SHARE, 1 / column.count())
    matches, span = math.ceil(share * rows), min(share + column.looseness, 1)
    now = _fetch(files, matches, matches if column.looseness else 1, span)
    by = after.key.bucketing
    if by and (by.field == field or columns[by.field].follows_order):
        buckets = max(round(span * after.buckets), 1)
    else:
        buckets = after.buckets
    reach = buckets / after.buckets
    pieces = buckets * _pieces(snapshot, after, columns, min(span / reach, 1), matches)
    future = _fetch(files.rewritten(rows), matches, min(pieces, matches), max(reach, share))
    return FilterForecast(snapshot.field_paths[field], matches, now, future)


def _pieces(
    snapshot: Snapshot, after: Order, columns: Mapping[int, Column], share: float, most: int
) -> int:
    """How many stretches a run of adjacent rows, `share` of a bucket, is cut into."""
    parts, vector = after.key.parts, after.key.by_locality
    loose = [
        p for p in parts if not (isinstance(p, ScalarSortField) and columns[p.field].follows_order)
    ]
    cells = [
        (part.partitions or most)
        if isinstance(part, VectorSortField)
        else columns[part.field].count()
        for part in loose
    ]
    if len(loose) < len(parts):
        # A slab is cubes as thick as itself, and the curve stays in it for one cube for each key.
        return math.ceil(math.prod(min(count, round(1 / share)) for count in cells) / len(parts))
    if vector:
        kind = snapshot.fields[vector.field].arrow.type
        least = least_ordered_rows(getattr(kind, "storage_type", kind).list_size)
        if snapshot.live_rows(snapshot.fragment_ids) >= least * after.buckets * math.prod(cells):
            return most
    return math.prod(cells)  # a cell's rows keep their order, unless they are enough for locality


def _fetch(files: Files, matches: int, pieces: int, span: float) -> Cost:
    """Equal pieces, anywhere in a share `span` of the table. Many rows are scaled from fewer."""
    part = min(_MOST_SIMULATED_ROWS / matches, 1)
    size, count = files.space.size, math.ceil(matches * part)
    first, spare = int(_FIRST_MATCH * (1 - span) * size), max(int(span * size * part) - count, 0)
    skipped = np.sort(np.random.default_rng(0).integers(spare + 1, size=math.ceil(pieces * part)))
    rows = first + np.arange(count) + skipped[np.arange(count) * len(skipped) // count]
    return as_cost(files.take(np.minimum(rows, size - 1)) / part)
