"""The step that rewrites small fragments, and those with many deleted rows."""

from collections.abc import Iterator
from typing import Self

from pyroaring import BitMap

from raylance.jobs.optimize.steps.base import (
    DELETION_THRESHOLD,
    SIZE_RATIO,
    RewriteStep,
    TableState,
    due_to_merge,
    one_by_one,
)
from raylance.jobs.rewrite.planner import (
    SMALL_SHARE,
    bytes_by_fragment,
    full_fragment_rows,
    stored_bytes,
)

_CHEAP_BYTES = 64 << 20


class Compact(RewriteStep):
    kind = "compact"

    @classmethod
    def due(cls, state: TableState) -> Iterator[Self]:
        """Yield the compaction of a table that has no sort order."""
        if state.sort_order.parts:
            return
        snapshot, movable = state.snapshot, state.fragments - state.held
        fullness, much_deleted = {}, BitMap()
        for id_, size in bytes_by_fragment(snapshot, movable).items():
            rows, written = snapshot.fragments[id_].num_rows, snapshot.fragments[id_].physical_rows
            share = rows / full_fragment_rows(rows, size, state.options.target_rows_per_fragment)
            if share < SMALL_SHARE:
                fullness[id_] = share
            if written - rows >= DELETION_THRESHOLD * written:
                much_deleted.add(id_)
        ids = list(fullness)
        small = BitMap(ids[position] for position in due_to_merge([*fullness.values()], SIZE_RATIO))
        if not state.is_worth_a_step(chosen := small | much_deleted):
            return
        # Lance puts new fragments last, so only taking the later ones along keeps the scan order.
        later = movable[movable.rank(chosen.min()) :] - chosen
        if stored_bytes(snapshot, later) <= max(stored_bytes(snapshot, chosen), _CHEAP_BYTES):
            chosen |= later
        reasons = [f"{len(small):,} fragments are small"] if small else []
        if much_deleted:
            reasons.append(f"{len(much_deleted):,} fragment(s) have many deleted rows")
        least = chosen.rank(min([*much_deleted[:1], *small[1:2]]))
        yield cls(", and ".join(reasons), one_by_one(chosen), least)
