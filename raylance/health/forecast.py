"""What a new order would gain and lose, for a dry run. It reads index files and a small sample."""

from collections.abc import Iterator, Sequence

import lance
import pyarrow as pa

from raylance.health.filter_cost import Column, is_time, predict_filter, sample_columns
from raylance.health.io_cost import Files
from raylance.health.partitions import Partitions
from raylance.health.topk_cost import Order, predict_searches, present_order
from raylance.jobs.rewrite.planner import RewritePlan
from raylance.kernels.quantiles import UNITS, plain_type
from raylance.report import FilterForecast, Forecast, SearchForecast
from raylance.table.snapshot import Snapshot

_RECENT_COMMITS = 20
_MOST_FILTERS = 4
_MOST_SUGGESTED_BUCKETS = 40  # each is one more place that a search must read
_BY_POSITION = ("zonemap", "bloomfilter")


def forecast(plan: RewritePlan) -> Forecast:
    """For sorting the whole table."""
    snapshot, key, bucketing = plan.snapshot, plan.sort_order, plan.sort_order.bucketing
    files, rows = Files.of(snapshot), snapshot.live_rows(snapshot.fragment_ids)
    if files is None or rows < 2:
        return Forecast()
    needed = [part.field for part in (*key.scalars, bucketing) if part]
    indexed = {id_ for segment in snapshot.segments for id_ in segment.fields}
    columns = sample_columns(snapshot, files, needed, indexed)
    after = Order(
        key, min(columns[bucketing.field].count(bucketing.unit), rows) if bucketing else 1
    )
    is_sorted = (
        2 * sum(snapshot.live_rows(r.fragments(snapshot)) for r in key.runs_in(snapshot)) > rows
    )
    ordered = [] if is_sorted else [column for column in columns.values() if column.follows_order]
    filters = [predict_filter(snapshot, files, after, columns, column.field) for column in ordered]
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


def _searches(snapshot: Snapshot, files: Files, after: Order) -> Iterator[SearchForecast]:
    """For every vector index, since one that the key leaves out may lose."""
    now = present_order(snapshot)
    for name in snapshot.indices:
        if index := Partitions.of(snapshot, name, files.space):
            top_k = predict_searches(index, files, now, after)
            yield SearchForecast(snapshot.field_paths[index.field], top_k)


def _suggested_bucket(snapshot: Snapshot, losing: Sequence[Column]) -> str | None:
    """The finest that leaves few enough buckets. A time is the likeliest to be filtered on."""
    for column in sorted(losing, key=lambda column: not is_time(column.values.type)):
        kind, path = plain_type(column.values.type), snapshot.field_paths[column.field]
        units = [unit for unit in reversed(UNITS) if unit != "hour" or pa.types.is_timestamp(kind)]
        for unit in units if is_time(kind) else [None]:
            if 1 < column.count(unit) <= _MOST_SUGGESTED_BUCKETS:
                return f"{unit}({path})" if unit else path
    return None


def _partial_upserts(snapshot: Snapshot) -> list[list[int]]:
    """For each recent commit that rewrote some columns of whole fragments, their field ids."""
    commits = filter(None, snapshot.dataset.get_transactions(_RECENT_COMMITS))
    updates = [c.operation for c in commits if isinstance(c.operation, lance.LanceOperation.Update)]
    return [update.fields_modified for update in updates if update.fields_modified]


def _notes(
    plan: RewritePlan, filters: Sequence[FilterForecast], losing: Sequence[Column]
) -> Iterator[str]:
    snapshot, key, paths = plan.snapshot, plan.sort_order, plan.snapshot.field_paths
    if plan.fragments != snapshot.fragment_ids:
        yield "The estimates are for sorting the whole table."
    if unlisted := [range_.column for range_ in filters[_MOST_FILTERS:]]:
        yield f"These columns follow the present order too: {', '.join(unlisted)}."
    if losing and key.by_locality:
        yield "within='insertion' makes such filters read fewer bytes, and small searches more."
    for name, (segment, *_) in snapshot.indices.items():
        if segment.kind in _BY_POSITION and segment.fields[0] in [c.field for c in losing]:
            yield f"Index {name} relies on the present order, and would skip fewer rows."
    for vector in key.vectors:
        if vector.index is None:
            yield f"Searches on {paths[vector.field]} cannot be estimated before it has an index."
