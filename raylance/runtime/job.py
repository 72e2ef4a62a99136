"""What every flow is given: an engine, a memory budget, and a way to tell how far it is."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from raylance.report import Progress
from raylance.runtime.engine import Engine

T = TypeVar("T")
R = TypeVar("R")
INDICES_AT_ONCE = 4


@dataclass
class Job:
    engine: Engine
    on_progress: Callable[[Progress], None] | None = None
    """The flow waits for it, so an error that it raises stops the job at a known point."""
    seconds: dict[str, float] = field(default_factory=dict)
    redone: list[str] = field(default_factory=list)

    @contextmanager
    def phase(self, name: str, steps: int = 1) -> Iterator[Callable[[], None]]:
        """Time a phase. Call what it yields after each step; the last one may be left out."""
        done = 0

        def advance(by: int = 1) -> None:
            nonlocal done
            done += by
            if self.on_progress:
                self.on_progress(Progress(name, done, steps))

        advance(0)
        started = time.perf_counter()
        try:
            yield advance
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
        if done < steps:
            advance(steps - done)

    def for_each_index(self, work: Callable[[T], R], indices: Sequence[T]) -> list[R | Exception]:
        """Work on a few indices at a time. One that fails gives its error, and the others go on."""
        outcomes: list[R | Exception] = []
        with (
            self.phase("indices", len(indices)) as advance,
            ThreadPoolExecutor(INDICES_AT_ONCE) as pool,
        ):
            try:
                for future in [pool.submit(work, index) for index in indices]:
                    error = future.exception()
                    self.engine.raise_if_cancelled()
                    outcomes.append(error if isinstance(error, Exception) else future.result())
                    advance()
            except BaseException:
                self.engine.cancel()  # or leaving the pool would wait for all of them
                raise
        return outcomes
