"""The indices of a table that cannot be kept up as they are, and the fragments that they hold."""

from collections.abc import Collection

from pyroaring import AbstractBitMap

from raylance.errors import UnsupportedTableError
from raylance.indices.formats import format_refusal
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot


def refused_indices(snapshot: Snapshot, upgraded: Collection[str] = ()) -> dict[str, str]:
    """Each one's reason, by name. A dry run leaves out those that will be `upgraded` first."""
    found = ((name, format_refusal(snapshot, name)) for name in snapshot.indices)
    return {name: refusal.reason for name, refusal in found if refusal and name not in upgraded}


def upgradable_indices(snapshot: Snapshot, names: Collection[str] | None = None) -> frozenset[str]:
    found = (
        (name, format_refusal(snapshot, name))
        for name in (snapshot.indices if names is None else names)
    )
    return frozenset(name for name, refusal in found if refusal and refusal.is_upgradable)


def refuse_rewrite(
    snapshot: Snapshot, fragments: AbstractBitMap, upgraded: Collection[str] = ()
) -> None:
    """Raise if a rewrite of these fragments would have to remap a refused index."""
    refused = refused_indices(snapshot, upgraded)
    held = (name for name in refused if coverage_of(snapshot.indices[name]) & fragments)
    if reasons := [refused[name] for name in held]:
        raise UnsupportedTableError(" ".join(reasons))
