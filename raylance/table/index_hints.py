"""What earlier calls learnt about a vector index, kept in the table's config.

Nothing depends on a hint being there, so one that cannot be read counts as none.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Annotated

from msgspec import Meta

from raylance.table.hints import decode_hint
from raylance.table.snapshot import Snapshot

_PREFIX = "raylance.index."


@dataclass(frozen=True)
class Usual:
    """As first measured for a model."""

    distance: float
    """From a row to its centroid, on average."""
    error: float
    outlying: float
    """The distance that few rows exceed."""
    imbalance: float


@dataclass(frozen=True)
class Hint:
    model: str
    """A digest of the model that it speaks of."""
    usual: Usual | None = None
    seen: list[str] = field(default_factory=list)
    """Signs of drift that new rows showed, which a sample of the whole table may miss."""
    settled: list[Annotated[int, Meta(ge=0, lt=1 << 53)]] = field(default_factory=list)
    """At the last retrain, the rows in each of a few groups of partitions."""


def read_hint(snapshot: Snapshot, name: str, model: str) -> Hint:
    saved = decode_hint(snapshot.dataset.config().get(f"{_PREFIX}{name}", ""), Hint)
    return saved if saved and saved.model == model else Hint(model)


def hint_updates(snapshot: Snapshot, name: str, hint: Hint) -> dict[str, str | None]:
    """Config changes that store the hint, and forget those of dropped indices."""
    config = snapshot.dataset.config()
    wanted: dict[str, str | None] = {key: None for key in config if key.startswith(_PREFIX)}
    for present in snapshot.indices:
        wanted.pop(f"{_PREFIX}{present}", None)
    if name in snapshot.indices:
        wanted[f"{_PREFIX}{name}"] = json.dumps(asdict(hint))
    return {key: value for key, value in wanted.items() if config.get(key) != value}
