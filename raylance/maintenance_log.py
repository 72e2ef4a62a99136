"""What `maintain` tells: a line for each action, Ray metrics, and a summary at its end."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from raylance.report import Report, printable
from raylance.running import ray_is_running
from raylance.units import format_bytes

_log = logging.getLogger("raylance.maintenance")


@dataclass(frozen=True)
class Maintenance:
    """How each table's last finished turn went, by URI."""

    reports: Mapping[str, Report]
    errors: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return not self.errors and all(report.ok for report in self.reports.values())

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        failures = [printable(f"optimize {uri}: {error}") for uri, error in self.errors.items()]
        return "\n".join([*map(str, self.reports.values()), *failures])


class Journal:
    def __init__(self) -> None:
        self._last: dict[str, Report | str] = {}
        self._metrics: Any = None

    def record(self, uri: str, outcome: Report | str, seconds: float) -> None:
        """A turn's outcome is its report, or the text of its error."""
        before, self._last[uri] = self._last.get(uri), outcome
        for level, line in _lines(outcome, before, seconds):
            _log.log(level, "%s: %s", printable(uri), printable(line))
        if ray_is_running():
            from raylance.actors.metrics import Metrics

            self._metrics = self._metrics or Metrics()
            self._metrics.record(uri, outcome if isinstance(outcome, Report) else None, seconds)

    def summary(self) -> Maintenance:
        return Maintenance(
            {uri: last for uri, last in self._last.items() if isinstance(last, Report)},
            {uri: last for uri, last in self._last.items() if isinstance(last, str)},
        )


def _lines(
    outcome: Report | str, before: Report | str | None, seconds: float
) -> Iterator[tuple[int, str]]:
    if isinstance(outcome, str):
        yield logging.ERROR, f"failed: {outcome}"
        return
    for action in outcome.actions:
        yield logging.INFO, str(action) if action.done else f"not done: {action}"
    for index in outcome.indices:
        if index.error:
            yield logging.ERROR, f"index {index.name} failed: {index.error}"
    for error in outcome.errors:
        yield logging.ERROR, f"refused: {error}"
    said = (*before.skipped, *before.notes) if isinstance(before, Report) else ()
    for remark in (*outcome.skipped, *outcome.notes):
        if remark not in said:
            yield logging.INFO, remark
    level = logging.INFO if outcome.actions or outcome.bytes_freed else logging.DEBUG
    if outcome.bytes_freed:
        yield level, f"freed {format_bytes(outcome.bytes_freed)} of old versions"
    yield level, f"at version {outcome.version_after} after {seconds:.1f} s"
