"""A job's task graph, and its replay on a cluster of any size.

The model is one coordinator, which does one thing at a time, and `cores` workers. Each takes the
step that has been ready for longest. Networks, stores and memory set no limits.
"""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Step:
    """A task, or what the coordinator did between two uses of its engine."""

    name: str
    seconds: float
    after: tuple[int, ...] = ()
    """The positions of the earlier steps that it waited for. A task's first submitted it."""
    is_task: bool = True
    objects: int = 0
    """For a task, the results of others that it takes, and its own beyond the first."""


@dataclass(frozen=True)
class RayCosts:
    """The seconds that Ray adds for a task, and for each end of an object between two tasks."""

    coordinator_per_task: float = 0
    coordinator_per_object: float = 0
    worker_per_task: float = 0
    worker_per_object: float = 0


@dataclass(frozen=True)
class Replay:
    seconds: float
    coordinator_seconds: float
    critical_path: Counter[str]
    """The seconds of the chain of steps that ends last, by name."""


def with_costs(steps, costs):
    """The graph on Ray."""
    seconds = [step.seconds for step in steps]
    for number, step in enumerate(steps):
        if step.is_task:
            seconds[number] += costs.worker_per_task + costs.worker_per_object * step.objects
            submitting = costs.coordinator_per_task + costs.coordinator_per_object * step.objects
            seconds[step.after[0]] += submitting
    return [replace(step, seconds=each) for step, each in zip(steps, seconds, strict=True)]


def task_seconds(steps):
    return sum(step.seconds for step in steps if step.is_task)


def stretched(steps, seconds):
    """Return the graph with tasks that take so many seconds in all, and the factor for that.

    What a task took beyond nine in ten of its kind is kept as it is: among thousands of short
    tasks, some are held up by the machine, which would not happen for longer in a larger one.
    """
    by_name = defaultdict(list)
    for step in steps:
        by_name[step.name].append(step.seconds)
    limits = {name: sorted(own)[len(own) * 9 // 10] for name, own in by_name.items()}
    usual = [min(step.seconds, limits[step.name]) * step.is_task for step in steps]
    more = (seconds - task_seconds(steps)) / sum(usual)
    pairs = zip(steps, usual, strict=True)
    return [replace(step, seconds=step.seconds + more * own) for step, own in pairs], more + 1


def replay(steps, cores):
    followers = [[] for _ in steps]
    for number, step in enumerate(steps):
        for earlier in step.after:
            followers[earlier].append(number)
    unmet = [len(step.after) for step in steps]
    # Both heaps hold a time, and the step that ended then.
    free = {True: [(0, -1)] * cores, False: [(0, -1)]}
    ready = [(0, number, -1) for number, count in enumerate(unmet) if not count]
    ends, held_back_by = [0] * len(steps), [-1] * len(steps)
    while ready:
        time, number, cause = heapq.heappop(ready)
        step = steps[number]
        start, held_back_by[number] = max((time, cause), free[step.is_task][0])
        ends[number] = start + step.seconds
        heapq.heapreplace(free[step.is_task], (ends[number], number))
        for follower in followers[number]:
            unmet[follower] -= 1
            if not unmet[follower]:
                last = max(steps[follower].after, key=ends.__getitem__)
                heapq.heappush(ready, (ends[last], follower, last))

    path, number = Counter(), ends.index(max(ends))
    while number >= 0:
        path[steps[number].name] += steps[number].seconds
        number = held_back_by[number]
    return Replay(max(ends), sum(step.seconds for step in steps if not step.is_task), path)
