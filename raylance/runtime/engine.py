"""The seam between job flows and whatever runs their tasks, and its threaded implementation."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from raylance.runtime.cancel import raise_if_set, stop_request
from raylance.runtime.memory import SHUFFLE_BUDGET, Container
from raylance.runtime.retry import with_retries

T = TypeVar("T")
Handle: TypeAlias = Any
"""A task's future result. As a top-level argument of another task it arrives as its value."""

_commit_locks: dict[str, threading.Lock] = {}


def one_at_a_time(uri: str, step: Callable[..., T], *args: Any) -> T:
    """Order this process's commits to a table. Against others, Lance's conditional put does."""
    with _commit_locks.setdefault(uri, threading.Lock()):
        return with_retries(step, *args)


@dataclass(frozen=True)
class TaskSettings:
    """What holds for every task of a job."""

    remote_args: Mapping[str, Any] = field(default_factory=dict)
    max_concurrency: int | None = None
    local_folder: str | None = None
    """The table, if it is a path that each node must see."""


class Engine(ABC):
    """Runs one job's tasks. Several threads of a flow may share it.

    A task is a module-level function that may run more than once.
    """

    name: str
    cpus: int
    """How many tasks can run at once just now."""
    window: int
    """How many tasks to keep submitted."""
    default_shuffle_budget: int

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._stop_request = stop_request.get()

    @abstractmethod
    def submit(
        self, task: Callable[..., Any], *args: Any, returns: int = 1, memory: int = 0
    ) -> list[Handle]:
        """Start a task. With `returns` above one, it returns a sequence of that many values.

        Ray starts it where `memory` bytes are not promised to other tasks; threads do not count
        memory. Under `max_concurrency`, this may wait for an earlier task to end.
        """

    @abstractmethod
    def get(self, handle: Handle) -> Any:
        """Wait for a result, and raise the task's own error if it failed."""

    @abstractmethod
    def commit(self, uri: str, step: Callable[..., T], *args: Any) -> T:
        """Run a step that commits, while no other job of this engine commits to this table."""

    @abstractmethod
    def abandon_tasks(self) -> None:
        """Drop the tasks that have not started, and wait for the others to end."""

    def cancel(self) -> None:
        """Make the flow stop at its next use of the engine."""
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        raise_if_set(self._cancelled, self._stop_request)

    def run(self, task: Callable[..., T], *args: Any) -> T:
        result: T = self.get(self.submit(task, *args)[0])
        return result

    def map(
        self,
        task: Callable[..., T],
        calls: Iterable[tuple[Any, ...]],
        window: int | None = None,
        memory: int = 0,
    ) -> Iterator[T]:
        """Yield each call's result in order, with at most `window` of them running or unread."""
        pending: deque[Handle] = deque()
        for args in calls:
            pending.extend(self.submit(task, *args, memory=memory))
            if len(pending) >= (window or self.window):
                yield self.get(pending.popleft())
        while pending:
            yield self.get(pending.popleft())


class LocalEngine(Engine):
    """Runs tasks on threads of this process."""

    name = "local"

    def __init__(
        self, default_shuffle_budget: int = SHUFFLE_BUDGET, cpus: int | None = None
    ) -> None:
        super().__init__()
        self.cpus = cpus or Container.current().cpus
        self.window = 4 * self.cpus
        self.default_shuffle_budget = default_shuffle_budget
        self._pool = ThreadPoolExecutor(self.cpus)

    def submit(
        self, task: Callable[..., Any], *args: Any, returns: int = 1, memory: int = 0
    ) -> list[Handle]:
        self.raise_if_cancelled()
        results: list[Future[Any]] = [Future() for _ in range(returns)]

        def execute() -> None:
            try:
                self.raise_if_cancelled()
                # The pool is first in, first out, so what we wait for has already started.
                values = [arg.result() if isinstance(arg, Future) else arg for arg in args]
                outcome = with_retries(task, *values)
            except BaseException as error:
                for result in results:
                    result.set_exception(error)
            else:
                for result, value in zip(
                    results, outcome if returns > 1 else [outcome], strict=True
                ):
                    result.set_result(value)

        self._pool.submit(execute)
        return results

    def get(self, handle: Handle) -> Any:
        return handle.result()

    def commit(self, uri: str, step: Callable[..., T], *args: Any) -> T:
        self.raise_if_cancelled()
        return one_at_a_time(uri, step, *args)

    def abandon_tasks(self) -> None:
        pool, self._pool = self._pool, ThreadPoolExecutor(self.cpus)
        pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self.cancel()
        self._pool.shutdown()
