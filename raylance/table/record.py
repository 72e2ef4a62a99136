"""What raylance records in the table's config. A hint: a run counts while its fragments do."""

import json
from dataclasses import asdict, dataclass

from raylance.errors import UnsupportedTableError
from raylance.table.snapshot import Snapshot

FORMAT = 1
_FORMAT_KEY, _KEY, _RUN = "raylance.format", "raylance.key", "raylance.run."


@dataclass(frozen=True)
class Run:
    """Fragments with consecutive ids, which are sorted as one."""

    first: int
    last: int
    fields: list[int]
    """The ids of the key's fields."""
    model: str
    """A digest of the centroids that ordered it."""


def runs(snapshot: Snapshot) -> list[Run]:
    config = snapshot.dataset.config()
    if config.get(_FORMAT_KEY, str(FORMAT)) != str(FORMAT):
        raise UnsupportedTableError(
            f"The table has {_FORMAT_KEY}={config[_FORMAT_KEY]!r}, and this raylance knows "
            f"format {FORMAT}. Upgrade raylance."
        )
    return [Run(**json.loads(value)) for key, value in config.items() if key.startswith(_RUN)]


def updates(snapshot: Snapshot, run: Run, replaces_up_to: int) -> dict[str, str | None]:
    """Config changes that record a run which is about to be committed, and forget dead ones.

    A run above `replaces_up_to` may be another job's, which is about to be committed too.
    """
    dead = [
        old
        for old in runs(snapshot)
        if old.last <= replaces_up_to
        and not snapshot.fragment_ids.range_cardinality(old.first, old.last + 1)
    ]
    return {
        **{f"{_RUN}{old.first}": None for old in dead},
        _FORMAT_KEY: str(FORMAT),
        _KEY: json.dumps({"by": [snapshot.field_paths.get(id_) for id_ in run.fields]}),
        f"{_RUN}{run.first}": json.dumps(asdict(run)),
    }
