"""The metric of the table's recorded key, which a new key's first index takes over."""

from bisect import bisect_left
from contextlib import suppress

from raylance.errors import InvalidInputError, UnsupportedTableError
from raylance.jobs.sorting.ordering import recorded_key
from raylance.table import record
from raylance.table.snapshot import Snapshot


def replaced_metric(snapshot: Snapshot) -> str | None:
    """For a column of floats. If the key's index is gone, it is sought in earlier versions."""
    saved, table = record.key(snapshot), snapshot.table
    if saved is None:
        return None
    if metric := _metric(snapshot):
        return metric

    def lacks_index(version: int) -> bool:
        if not table.has_version(version):  # a cleanup has removed it
            return False
        earlier = table.at(version)
        return record.key(earlier) == saved and not _metric(earlier)

    last = bisect_left(range(1, snapshot.version), True, key=lacks_index)
    is_known = last > 0 and table.has_version(last) and record.key(table.at(last)) == saved
    return _metric(table.at(last)) if is_known else None


def _metric(snapshot: Snapshot) -> str | None:
    with suppress(InvalidInputError, UnsupportedTableError):  # the key's columns have changed
        if key := recorded_key(snapshot):
            return next((v.metric for v in key.vectors if v.index and v.metric != "hamming"), None)
    return None
