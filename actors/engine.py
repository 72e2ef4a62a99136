"""The engine that runs tasks on Ray. It lives in the coordinator, which owns their results."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from raylance.actors.committer import commit_on_actor
from raylance.actors.results import result_of
from raylance.engine import Engine, Handle
from raylance.errors import with_retries

T = TypeVar("T")
_TASK_OPTIONS = {"max_retries": 8, "scheduling_strategy": "SPREAD"}
# With a heap for each of Lance's threads, and Arrow's own, freed memory doubles a worker's size.
_WORKER_VARIABLES = {"MALLOC_ARENA_MAX": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
_LEAST_WINDOW = 32  # queued tasks are what makes an autoscaler add nodes
_OBJECT_STORE_SHARE = 0.5
_POLL_SECONDS = 0.2


@ray.remote
def _run(task: Callable[..., Any], *args: Any) -> Any:
    return with_retries(task, *args)


class RayEngine(Engine):
    name = "ray"

    def __init__(self, remote_args: dict[str, Any]) -> None:
        super().__init__()
        environment = dict(remote_args.get("runtime_env") or {})
        environment["env_vars"] = _WORKER_VARIABLES | environment.get("env_vars", {})
        options = {**_TASK_OPTIONS, **remote_args, "runtime_env": environment}
        self._remote = cache(
            lambda name, n: _run.options(**options | {"name": name, "num_returns": n})
        )
        self._unfinished: set[Handle] = set()
        self._lock = threading.Lock()
        resources = ray.cluster_resources()
        self.cpus = max(int(resources.get("CPU", 0) / (remote_args.get("num_cpus") or 1)), 1)
        self.window = max(4 * self.cpus, _LEAST_WINDOW)
        self.default_shuffle_budget = int(resources["object_store_memory"] * _OBJECT_STORE_SHARE)

    def submit(self, task: Callable[..., Any], *args: Any, returns: int = 1) -> list[Handle]:
        self.raise_if_cancelled()
        submitted = self._remote(task.__name__.lstrip("_"), returns).remote(task, *args)
        handles: list[Handle] = submitted if returns > 1 else [submitted]
        with self._lock:
            self._unfinished.add(handles[-1])  # of several results, the last is the small one
        return handles

    def get(self, handle: Handle) -> Any:
        while not ray.wait([handle], timeout=_POLL_SECONDS)[0]:
            self.raise_if_cancelled()
        with self._lock:
            self._unfinished.discard(handle)
        return result_of(handle)

    def commit(self, uri: str, step: Callable[..., T], *args: Any) -> T:
        self.raise_if_cancelled()
        result: T = commit_on_actor(uri, step, *args)
        return result

    def abandon_tasks(self) -> None:
        with self._lock:
            handles, self._unfinished = list(self._unfinished), set()
        _, running = ray.wait(handles, num_returns=len(handles), timeout=0, fetch_local=False)
        for handle in running:
            with suppress(RayError):
                ray.cancel(handle)
        ray.wait(running, num_returns=len(running), timeout=60, fetch_local=False)
