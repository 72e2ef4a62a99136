"""Forecasts what a new sort order would gain and lose, for a dry run.

Searches are simulated from the index files. Filters lose if their column follows the present row
order, which a small sample shows.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylance.health.io_cost import Files, as_cost
from raylance.health.partitions import Partitions
from raylance.health.topk_cost import BucketedOrder, predict_searches, stored_order
from raylance.indices.kinds import kind_of
from raylance.jobs.rewrite.planner import RewritePlan
from raylance.jobs.sort_order.spec import ScalarSortField, VectorSortField
from raylance.kernels.arrays import Array
from raylance.kernels.locality import least_ordered_rows
from raylance.kernels.nested import storage_type
from raylance.kernels.quantiles import (
    UNITS,
    Quantiles,
    buckets_of,
    comparable,
    is_scalar,
    plain_type,
    tally,
)
from raylance.report import Cost, FilterForecast, Forecast, SearchForecast
from raylance.table.snapshot import Snapshot

_RECENT_COMMITS = 20
_MOST_FILTERS = 4
_MOST_SUGGESTED_BUCKETS = 40  # each is one more range that a search must read
_SAMPLE_ROWS, _SCREENED_PAIRS = 128, 4
_MOST_COLUMNS = 16  # that are sampled for their type or index, and again for how they screened
_MOST_VALUE_BYTES = 256  # nobody filters on a range of longer values
_FOLLOWS_BELOW = 0.35
_MEDIAN_GAP_IN_A_SPAN = 1 - 0.5**0.5  # between two points drawn evenly from it
_LEAST_SHARE = 0.01
_MOST_SIMULATED_ROWS = 1 << 16
_FIRST_MATCH = 0.38  # a position in the table that is unlikely to be the edge of a fragment


@dataclass(frozen=True, eq=False)
class _ColumnSample:
    field: int
    values: pa.Array
    """The values of evenly spaced rows, in the table's order."""

    @cached_property
    def _quantiles(self) -> Array:
        keys = comparable(self.values)
        quantiles = Quantiles.of(keys)
        return quantiles.cdf.take(quantiles.cells(keys).view(np.int64))

    def disorder(self, stride: int = 1) -> float:
        """Return how much neighbours differ, relative to any two rows: 0 if sorted, 1 at random."""
        apart = np.abs(self._quantiles[:, None] - self._quantiles).mean()
        return float(np.abs(np.diff(self._quantiles))[::stride].mean() / apart) if apart else 1.0

    @cached_property
    def follows_order(self) -> bool:
        return self.disorder() < _FOLLOWS_BELOW

    @property
    def overlap(self) -> float:
        """The share of the table over which rows of like values are mixed with others."""
        step = np.median(np.abs(np.diff(self._quantiles)))
        return float(max(step - 1 / len(self.values), 0) / _MEDIAN_GAP_IN_A_SPAN)

    def count(self, unit: str | None = None) -> int:
        """Estimate the column's distinct values, or its buckets under a calendar unit."""
        buckets, rows = tally(buckets_of(self.values, unit))
        single, double = int(np.count_nonzero(rows == 1)), int(np.count_nonzero(rows == 2))
        estimate = len(rows) + single * (single - 1) // (2 * double + 2)  # Chao's
        if unit and buckets.null_count < len(buckets):
            span = pc.max(buckets).as_py() - pc.min(buckets).as_py() + 1 + buckets.null_count
            return min(estimate, int(span))
        return estimate


def forecast(plan: RewritePlan) -> Forecast:
    """Forecast the effect of sorting the whole table."""
    snapshot, sort_order, bucketing = plan.snapshot, plan.sort_order, plan.sort_order.bucketing
    files, rows = Files.of(snapshot), snapshot.live_rows(snapshot.fragment_ids)
    if files is None or rows < 2:
        return Forecast()
    needed = [part.field for part in (*sort_order.scalars, bucketing) if part]
    indexed = {id_ for segment in snapshot.segments for id_ in segment.fields}
    columns = _sample_columns(snapshot, files, needed, indexed)
    after = BucketedOrder(
        sort_order, min(columns[bucketing.field].count(bucketing.unit), rows) if bucketing else 1
    )
    is_sorted = (
        2 * sum(snapshot.live_rows(r.fragments(snapshot)) for r in sort_order.runs_in(snapshot))
        > rows
    )
    ordered = [] if is_sorted else [column for column in columns.values() if column.follows_order]
    filters = [_predict_filter(snapshot, files, after, columns, column.field) for column in ordered]
    losing = [column for column, range_ in zip(ordered, filters, strict=True) if range_.is_loss]
    filters.sort(key=lambda range_: not range_.is_loss)
    upserts = _partial_upserts(snapshot)
    upserted = sorted({id_ for fields in upserts for id_ in fields} & snapshot.fields.keys())
    return Forecast(
        searches=tuple(_searches(snapshot, files, after)),
        filters=tuple(filters[:_MOST_FILTERS]),
        bucket_by=None if bucketing else _suggested_bucket(snapshot, losing),
        partial_upserts=len(upserts),
        upserted_columns=tuple(snapshot.field_paths[id_] for id_ in upserted),
        notes=tuple(_notes(plan, filters, losing)),
    )


def _searches(snapshot: Snapshot, files: Files, after: BucketedOrder) -> Iterator[SearchForecast]:
    """Forecast searches on every vector index, since one outside the sort order may lose."""
    now = stored_order(snapshot)
    for name in snapshot.indices:
        if index := Partitions.of(snapshot, name, files.space):
            top_k = predict_searches(index, files, now, after)
            yield SearchForecast(snapshot.field_paths[index.field], top_k)


def _suggested_bucket(snapshot: Snapshot, losing: Sequence[_ColumnSample]) -> str | None:
    """Suggest the finest `bucket_by` with few enough buckets, on a time column if possible."""
    for column in sorted(losing, key=lambda column: not _is_time(column.values.type)):
        kind, path = plain_type(column.values.type), snapshot.field_paths[column.field]
        units = [unit for unit in reversed(UNITS) if unit != "hour" or pa.types.is_timestamp(kind)]
        for unit in units if _is_time(kind) else [None]:
            if 1 < column.count(unit) <= _MOST_SUGGESTED_BUCKETS:
                return f"{unit}({path})" if unit else path
    return None


def _partial_upserts(snapshot: Snapshot) -> list[list[int]]:
    """Return the field ids of each recent commit that rewrote some columns of whole fragments."""
    commits = filter(None, snapshot.dataset.get_transactions(_RECENT_COMMITS))
    updates = [c.operation for c in commits if isinstance(c.operation, lance.LanceOperation.Update)]
    return [update.fields_modified for update in updates if update.fields_modified]


def _notes(
    plan: RewritePlan, filters: Sequence[FilterForecast], losing: Sequence[_ColumnSample]
) -> Iterator[str]:
    snapshot, sort_order, paths = plan.snapshot, plan.sort_order, plan.snapshot.field_paths
    if plan.fragments != snapshot.fragment_ids:
        yield "The estimates are for sorting the whole table."
    if unlisted := [range_.column for range_ in filters[_MOST_FILTERS:]]:
        yield f"These columns follow the present order too: {', '.join(unlisted)}."
    if losing and sort_order.by_locality:
        yield "within='insertion' makes such filters read fewer bytes, and small searches more."
    for name, (segment, *_) in snapshot.indices.items():
        if kind_of(segment).has_zones and segment.fields[0] in [c.field for c in losing]:
            yield f"Index {name} relies on the present order, and would skip fewer rows."
    for vector in sort_order.vectors:
        if vector.index is None:
            yield f"Searches on {paths[vector.field]} cannot be estimated before it has an index."


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(plain_type(kind)) or pa.types.is_date(plain_type(kind)))


def _sample_columns(
    snapshot: Snapshot, files: Files, needed: Sequence[int], indexed: Collection[int]
) -> dict[int, _ColumnSample]:
    """Sample the `needed` fields and those that may follow the row order.

    Those likeliest in a filter come first. Every column costs 8 values, and a few dozen cost more.
    """
    rows, widths = snapshot.live_rows(snapshot.fragment_ids), files.row_bytes_by_field()
    kinds = {id_: field.arrow.type for id_, field in snapshot.fields.items()}
    for id_, field in snapshot.fields.items():
        for item in () if pa.types.is_struct(field.arrow.type) else field.family - {id_}:
            kinds.pop(item, None)  # it lies in a list
    scalars = [i for i, kind in kinds.items() if is_scalar(kind) and widths[i] <= _MOST_VALUE_BYTES]
    scalars.sort(key=lambda id_: (id_ not in indexed, not _is_time(kinds[id_])))
    likely, others = scalars[:_MOST_COLUMNS], scalars[_MOST_COLUMNS:]
    offsets = np.linspace(0, rows - 1, min(_SAMPLE_ROWS, rows)).astype(np.int64)
    firsts = np.linspace(0, len(offsets) - 2, _SCREENED_PAIRS).astype(np.int64)
    screened = _take_columns(
        snapshot, others, offsets.take(np.ravel([firsts, firsts + 1], order="F"))
    )
    ranked = sorted((column.disorder(stride=2), column.field) for column in screened)
    passed = [id_ for disorder, id_ in ranked[:_MOST_COLUMNS] if disorder < 2 * _FOLLOWS_BELOW]
    chosen = list(dict.fromkeys([*likely, *passed, *needed]))
    return {column.field: column for column in _take_columns(snapshot, chosen, offsets)}


def _take_columns(snapshot: Snapshot, fields: list[int], offsets: Array) -> list[_ColumnSample]:
    if not fields:
        return []
    taken = snapshot.dataset.take(offsets.tolist(), [snapshot.field_paths[id_] for id_ in fields])
    columns = []
    for id_ in fields:
        top, *below = snapshot.fields[id_].names
        values = pc.struct_field(taken[top], below) if below else taken[top]
        columns.append(_ColumnSample(id_, values.combine_chunks()))
    return columns


def _predict_filter(
    snapshot: Snapshot,
    files: Files,
    after: BucketedOrder,
    columns: Mapping[int, _ColumnSample],
    field: int,
) -> FilterForecast:
    """Estimate a range filter that matches 1% of the rows, or one value if that has more."""
    rows, column = snapshot.live_rows(snapshot.fragment_ids), columns[field]
    share = max(_LEAST_SHARE, 1 / column.count())
    matches, span = math.ceil(share * rows), min(share + column.overlap, 1)
    now = _fetch_cost(files, matches, matches if column.overlap else 1, span)
    by = after.sort_order.bucketing
    if by and (by.field == field or columns[by.field].follows_order):
        buckets = max(round(span * after.buckets), 1)
    else:
        buckets = after.buckets
    reach = buckets / after.buckets
    ranges = buckets * _range_count(snapshot, after, columns, min(span / reach, 1), matches)
    future = _fetch_cost(files.rewritten(rows), matches, min(ranges, matches), max(reach, share))
    return FilterForecast(snapshot.field_paths[field], matches, now, future)


def _range_count(
    snapshot: Snapshot,
    after: BucketedOrder,
    columns: Mapping[int, _ColumnSample],
    share: float,
    most: int,
) -> int:
    """Estimate how many ranges the new order cuts adjacent rows into, `share` of a bucket."""
    parts, vector = after.sort_order.parts, after.sort_order.by_locality
    unordered = [
        p for p in parts if not (isinstance(p, ScalarSortField) and columns[p.field].follows_order)
    ]
    cells = [
        (part.partitions or most)
        if isinstance(part, VectorSortField)
        else columns[part.field].count()
        for part in unordered
    ]
    if len(unordered) < len(parts):
        # A slab is cubes as thick as itself, and the curve stays in it for one cube for each key.
        return math.ceil(math.prod(min(count, round(1 / share)) for count in cells) / len(parts))
    if vector:
        kind = snapshot.fields[vector.field].arrow.type
        least = least_ordered_rows(storage_type(kind).list_size)
        if snapshot.live_rows(snapshot.fragment_ids) >= least * after.buckets * math.prod(cells):
            return most
    return math.prod(cells)  # a cell's rows keep their order, unless they are enough for locality


def _fetch_cost(files: Files, matches: int, ranges: int, span: float) -> Cost:
    """Estimate the cost of fetching equal ranges that lie anywhere in a share `span` of the table.

    The cost of many rows is extrapolated from fewer.
    """
    part = min(_MOST_SIMULATED_ROWS / matches, 1)
    size, count = files.space.size, math.ceil(matches * part)
    first, slack = int(_FIRST_MATCH * (1 - span) * size), max(int(span * size * part) - count, 0)
    skipped = np.sort(np.random.default_rng(0).integers(slack + 1, size=math.ceil(ranges * part)))
    rows = first + np.arange(count) + skipped[np.arange(count) * len(skipped) // count]
    return as_cost(files.take(np.minimum(rows, size - 1)) / part)
