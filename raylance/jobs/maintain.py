"""The maintain job: `optimize`, again and again, for many tables."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from raylance.errors import CancelledError, InvalidInputError
from raylance.jobs.dispatch import Dispatcher, ray_is_running
from raylance.report import Report, printable
from raylance.runtime.cancel import Terminated, sigterm_raises, stop_request
from raylance.runtime.redact import describe
from raylance.table.resolve import TableLike, locate
from raylance.units import format_bytes, parse_count, parse_duration

_log = logging.getLogger("raylance.maintenance")
# Large work takes turns in a queue of its own, so that no amount of it holds up the rest. Small
# work has two, so that neither does one table whose store is slow to answer.
_LARGE_BYTES = 1 << 30
_LARGE_AT_ONCE, _SMALL_AT_ONCE = 1, 2
_POLL_SECONDS = 0.1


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


class _Journal:
    """Logs each turn, and keeps each table's last outcome."""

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


def maintain(
    optimize: Callable[..., Report],
    keywords: Mapping[str, Any],
    dispatcher: Dispatcher,
    uris: TableLike | Iterable[TableLike],
    interval: timedelta | float | str,
    stop: threading.Event | None,
    rounds: int | str | None,
) -> Maintenance:
    """Give each table its turns, each of which is a call of `optimize` with these keywords."""
    seconds = parse_duration(interval, "interval").total_seconds()
    turns = float("inf") if rounds is None else parse_count(rounds, "rounds")
    if not seconds and rounds is None:
        raise InvalidInputError("interval must be above zero, unless rounds sets an end.")
    if not isinstance(stop, threading.Event | None):
        raise InvalidInputError("stop must be a threading.Event.")
    tables = _tables(uris, keywords, turns)
    # Chosen once: a Ray that one large job had started would stay, with its idle workers.
    engine = dispatcher.choose(0)
    journal = _Journal()
    with suppress(Terminated), sigterm_raises():
        if engine == "ray":
            dispatcher.connect()  # here, as a Ray that it starts ends with the thread
        _log.info("Maintaining %d table(s) every %g s, on engine %s.", len(tables), seconds, engine)
        turn = partial(optimize, **{**keywords, "engine": engine})
        schedule = _Schedule(tables, seconds, turn, journal)
        try:
            while schedule.step() and not (stop and stop.is_set()):
                pass
        finally:
            schedule.close()
    return journal.summary()


@dataclass(eq=False)
class _ScheduledTable:
    uri: str
    named_by: Mapping[str, Any]
    turns_left: float
    began: float = float("-inf")


def _tables(uris: Any, options: Mapping[str, Any], turns: float) -> list[_ScheduledTable]:
    if options.get("table_id") is not None:
        raise InvalidInputError("With namespace_client, give the table ids in place of uris.")
    client, lock = options.get("namespace_client"), options.get("commit_lock")
    is_one = isinstance(uris, str | os.PathLike) or not isinstance(uris, Iterable)
    tables: dict[str, _ScheduledTable] = {}
    for each in [uris] if is_one else uris:
        uri, table_id = (each, None) if client is None else (None, each)
        found = locate(uri, options.get("storage_options"), client, table_id, lock).uri
        tables.setdefault(found, _ScheduledTable(found, {"uri": uri, "table_id": table_id}, turns))
    if not tables:
        raise InvalidInputError("Name at least one table to maintain.")
    if lock and len(tables) > 1:
        raise InvalidInputError("A commit_lock guards one table's versions, so name one table.")
    return list(tables.values())


class _Schedule:
    def __init__(
        self,
        tables: list[_ScheduledTable],
        seconds: float,
        optimize: partial[Report],
        journal: _Journal,
    ) -> None:
        self._seconds, self._call, self._journal = seconds, optimize, journal
        self._resting = tables
        self._running: dict[Future[Report | None], _ScheduledTable] = {}
        self._halt = threading.Event()
        self._small, self._large = (
            ThreadPoolExecutor(count, initializer=stop_request.set, initargs=(self._halt,))
            for count in (_SMALL_AT_ONCE, _LARGE_AT_ONCE)
        )

    def step(self) -> bool:
        """Start the turns that are due, and wait a moment. False once there are no more."""
        resting, self._resting = self._resting, []
        for table in resting:
            if time.monotonic() - table.began < self._seconds:
                self._resting.append(table)
            else:
                self._running[self._small.submit(self._turn_if_small, table)] = table
        if not self._running:
            _release_actors()
            time.sleep(_POLL_SECONDS)
        for turn in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
            self._conclude(turn, self._running.pop(turn))
        return bool(self._resting or self._running)

    def close(self) -> None:
        self._halt.set()
        for pool in (self._small, self._large):
            pool.shutdown(cancel_futures=True)
        for turn, table in self._running.items():
            is_stopped = turn.cancelled() or isinstance(turn.exception(), CancelledError)
            if is_stopped or (outcome := _outcome(turn)) is None:
                _log.info("%s: stopped. Finished work is kept.", printable(table.uri))
            else:
                self._journal.record(table.uri, outcome, time.monotonic() - table.began)
        self._running.clear()
        _release_actors()

    def _turn_if_small(self, table: _ScheduledTable) -> Report | None:
        table.began = time.monotonic()
        plan = self._optimize(table, dry_run=True)
        if self._call.keywords.get("dry_run"):
            return plan
        if (size := sum(action.bytes for action in plan.actions)) < _LARGE_BYTES:
            return self._optimize(table)
        _log.info("%s: queued %s of work.", printable(table.uri), format_bytes(size))
        return None

    def _optimize(self, table: _ScheduledTable, **options: Any) -> Report:
        return self._call(**table.named_by, **options)

    def _conclude(self, turn: "Future[Report | None]", table: _ScheduledTable) -> None:
        if (outcome := _outcome(turn)) is None:
            self._running[self._large.submit(self._optimize, table)] = table
            return
        self._journal.record(table.uri, outcome, time.monotonic() - table.began)
        table.turns_left -= 1
        if table.turns_left:
            self._resting.append(table)


def _outcome(turn: "Future[Report | None]") -> Report | str | None:
    error = turn.exception()
    return describe(error, {}) if error else turn.result()


def _release_actors() -> None:
    if driver := sys.modules.get("raylance.actors.driver"):
        driver.release_actors()
