"""What checking a table's indices against its rows found."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from raylance.report import printable

Kind: TypeAlias = Literal[
    "coverage", "missing", "extra", "doubled", "misplaced", "unreadable", "dead entries"
]
_PROBLEMS_PRINTED = 50


@dataclass(frozen=True)
class Problem:
    index: str
    fragment: int | None
    """None where the fault is in a whole segment, or in a query."""
    kind: Kind
    detail: str

    def __str__(self) -> str:
        place = "" if self.fragment is None else f", fragment {self.fragment}"
        return f"{self.index}{place}: {self.kind}: {self.detail}"


@dataclass(frozen=True)
class IndexCheck:
    name: str
    segments: int
    rows: int
    """The live rows that the index claims."""
    unindexed_rows: int
    method: str
    """How it was checked, or why it was not."""


@dataclass(frozen=True)
class Verification:
    uri: str
    version: int
    indices: tuple[IndexCheck, ...] = ()
    problems: tuple[Problem, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        return "\n".join(printable(line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        verdict = "ok" if self.ok else f"{len(self.problems):,} problem(s)"
        yield f"verify {self.uri}: {verdict} at version {self.version}"
        if not self.indices:
            yield "  no index to check"
        for index in self.indices:
            tail = f", {index.unindexed_rows:,} not indexed yet" if index.unindexed_rows else ""
            size = f"{index.rows:,} rows in {index.segments} segment(s){tail}"
            yield f"  {'index':<14}{index.name}: {size}; {index.method}"
        for problem in self.problems[:_PROBLEMS_PRINTED]:
            yield f"  {'problem':<14}{problem}"
        if len(self.problems) > _PROBLEMS_PRINTED:
            yield f"  and {len(self.problems) - _PROBLEMS_PRINTED:,} more, listed in the JSON form"
