"""The step that rewrites small fragments, and those with many deleted rows."""

from collections.abc import Iterator
from typing import Self

from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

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
        taken = with_later_fragments(state, chosen)
        reasons = [f"{len(small):,} fragments are small"] if small else []
        if much_deleted:
            reasons.append(f"{len(much_deleted):,} fragment(s) have many deleted rows")
        least = taken.rank(min([*much_deleted[:1], *small[1:2]]))
        yield cls(", and ".join(reasons), one_by_one(taken), least)


def with_later_fragments(state: TableState, chosen: AbstractBitMap) -> FrozenBitMap:
    """Add the later fragments if that is cheap. Lance puts new ones last, so it keeps the order."""
    snapshot, movable = state.snapshot, state.fragments - state.held
    later = movable[movable.rank(chosen.min()) :] - chosen
    is_cheap = stored_bytes(snapshot, later) <= max(stored_bytes(snapshot, chosen), _CHEAP_BYTES)
    return FrozenBitMap(chosen | later if is_cheap else chosen)
