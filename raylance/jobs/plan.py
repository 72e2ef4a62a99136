"""Plans a rewrite from one pinned version. Nothing here writes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pyroaring import BitMap, FrozenBitMap

from raylance.errors import InvalidInputError, describe
from raylance.faults import is_storage_failure
from raylance.indices.refusals import refuse_rewrite
from raylance.jobs.rows import sizing
from raylance.jobs.sorting.ordering import Key, parse_key
from raylance.kernels.arrays import high_halves
from raylance.kernels.row_sets import union_of
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class Request:
    memory_budget: int
    shuffle_budget: int | None
    target_rows_per_fragment: int | None
    max_manifest_bytes: int
    by: tuple[str, ...] = ()
    """With none, rows keep their order."""
    bucket_by: str | None = None
    within: str = "locality"
    where: str | None = None
    fragments: FrozenBitMap | None = None
    """Those that upkeep chose. They are rewritten even if they are in order."""
    pools_buckets: bool = True
    """Whether small buckets may share fragments, where there are many."""
    upgraded: frozenset[str] = frozenset()
    """In a dry run, the indices that the call would upgrade first."""

    def sorting(self, by: object, bucket_by: object, within: object, where: object) -> "Request":
        """With these arguments of a user's."""
        columns = tuple(by) if isinstance(by, Iterable) and not isinstance(by, str) else (by,)
        if not all(isinstance(column, str) for column in columns):
            raise InvalidInputError(f"by={by!r} must name columns, as in by=['embedding'].")
        if not isinstance(bucket_by, str | None):
            raise InvalidInputError(f"bucket_by={bucket_by!r} must be text, like 'month(ts)'.")
        if not (where is None or (isinstance(where, str) and where.strip() and columns)):
            raise InvalidInputError(f"where={where!r} must be an SQL filter, and needs a key.")
        within = str(within).strip().lower()
        return replace(self, by=columns, bucket_by=bucket_by, within=within, where=where)

    @property
    def names_key(self) -> bool:
        """Whether its key becomes the table's."""
        return self.where is None and self.fragments is None


@dataclass(frozen=True)
class Plan:
    request: Request
    snapshot: Snapshot
    fragments: FrozenBitMap
    key: Key
    rows: int
    row_bytes: float
    """Of a decoded row, on average."""
    manifest_bytes: int

    @property
    def decoded_bytes(self) -> int:
        return int(self.rows * self.row_bytes)

    @cached_property
    def stored_bytes(self) -> int:
        return sizing.stored_bytes(self.snapshot, self.fragments) or self.decoded_bytes

    @property
    def full_fragment_rows(self) -> int:
        target = self.request.target_rows_per_fragment
        return sizing.full_fragment_rows(self.rows, self.stored_bytes, target)

    @property
    def is_merge(self) -> bool:
        """Whether so many of its rows are in order already that it may need no shuffle."""
        runs = (run.fragments(self.snapshot) for run in self.key.runs_in(self.snapshot))
        in_order = union_of(runs) & self.fragments
        return not self.key.parts or 2 * self.snapshot.live_rows(in_order) >= self.rows


@dataclass(frozen=True)
class NoWork:
    reason: str
    key: Key


def plan_recluster(snapshot: Snapshot, request: Request) -> Plan | NoWork:
    refuse_unknown_features(snapshot)
    key = parse_key(snapshot, request.by, request.bucket_by, request.within)
    if request.fragments is not None:
        fragments = request.fragments & snapshot.fragment_ids
    elif not key.parts:
        return NoWork("by=[] forgets the key, and moves no row", key)
    elif request.where is not None:
        fragments = _touched_by(snapshot, request.where)
    else:
        fragments = snapshot.fragment_ids
    if not (rows := snapshot.live_rows(fragments)):
        return NoWork("no row matches" if request.where else "the table has no rows", key)
    if request.fragments is None and _is_in_order(snapshot, key, fragments):
        names = ", ".join(snapshot.field_paths[part.field] for part in key.parts)
        return NoWork(f"the rows are already in order of {names}", key)
    # A key's index must take in the rows that it lacks, so it counts wherever they lie.
    of_key = (segment for v in key.vectors if v.index for segment in snapshot.indices[v.index])
    refuse_rewrite(snapshot, fragments | coverage_of(of_key), request.upgraded)
    budgets = {"memory_budget": request.memory_budget, "shuffle_budget": request.shuffle_budget}
    row_bytes, manifest_bytes = sizing.weigh_rows(snapshot, fragments, budgets), 0
    if snapshot.has_stable_row_ids and key.parts:
        group = sizing.VERSION_SORT_ROWS if key.by_locality else 1
        manifest_bytes = sizing.weigh_manifest(
            snapshot, fragments, group, request.max_manifest_bytes
        )
    return Plan(request, snapshot, fragments, key, rows, row_bytes, manifest_bytes)


def _is_in_order(snapshot: Snapshot, key: Key, fragments: FrozenBitMap) -> bool:
    """Whether they make one run for each bucket."""
    rest, buckets = BitMap(fragments), set()
    for run in key.runs_in(snapshot):
        if run.model == key.model and (ours := run.fragments(snapshot) & fragments):
            if run.bucket in buckets:
                return False
            buckets.add(run.bucket)
            rest -= ours
    return not rest


def _touched_by(snapshot: Snapshot, where: str) -> FrozenBitMap:
    touched = BitMap()
    try:
        scanner = snapshot.dataset.scanner(
            columns=[], filter=where, with_row_address=True, batch_size=1 << 16
        )
        scanner.explain_plan()
    except (OSError, ValueError) as error:
        if is_storage_failure(error):
            raise
        reason = describe(error, snapshot.table.storage_options)
        raise InvalidInputError(
            f"where={where!r} is not a filter on this table: {reason}"
        ) from error
    for batch in scanner.to_batches():
        touched.update(np.unique(high_halves(batch["_rowaddr"].to_numpy())).tolist())
    return FrozenBitMap(touched)
