"""Whether an index can be kept up in the format that it has. Nothing here writes."""

from dataclasses import dataclass

from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class FormatRefusal:
    """Why an index can be neither extended nor remapped as it is."""

    reason: str
    """Whole sentences that name the index and, if it can be upgraded, the clients locked out."""
    is_upgradable: bool


def format_refusal(snapshot: Snapshot, name: str) -> FormatRefusal | None:
    return None
