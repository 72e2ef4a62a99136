"""The coordinator actor, which runs job flows."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from raylance.actors.cluster import POLL_SECONDS
from raylance.actors.committer import committer
from raylance.actors.ray_engine import RayEngine
from raylance.report import Progress
from raylance.runtime.engine import TaskSettings
from raylance.runtime.job import Job

T = TypeVar("T")


@dataclass
class _Running:
    engine: RayEngine
    events: "queue.Queue[Progress | None]" = field(default_factory=queue.Queue)
    seen: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def tell(self, progress: Progress) -> None:
        self.events.put(progress)
        while not self.seen.acquire(timeout=POLL_SECONDS):
            self.engine.raise_if_cancelled()


class Coordinator:
    """Runs each job on a thread. It serves one driver's calls, and dies with that driver."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Running] = {}

    def open(self, job: str, settings: TaskSettings) -> None:
        self._jobs[job] = _Running(RayEngine(settings))

    def run(self, job: str, flow: Callable[[Job], T], commits: bool, reports: bool) -> T:
        running = self._jobs[job]
        try:
            if commits:
                committer()  # if the driver has not started it, it starts while the tasks run
            running.engine.prepare(commits)
            return flow(Job(running.engine, running.tell if reports else None))
        finally:
            running.engine.abandon_tasks()
            running.events.put(None)

    def next_event(self, job: str, seen_one: bool) -> Progress | None:
        """Let the flow go on past the last event, and wait for the next. None at the job's end."""
        if seen_one:
            self._jobs[job].seen.release()
        return self._jobs[job].events.get()

    def close(self, job: str) -> None:
        self._jobs.pop(job).engine.cancel()
