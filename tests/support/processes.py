"""Kills the processes of a job at a given phase. Only descendants of this process are touched.

Run as a script, this is a driver: `processes.py JOB URI ENGINE PHASE` waits at that phase.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import clusters
import others
import psutil

from raylance.cli import local_ray

PHASES = {
    "recluster": [
        "keys",
        "shuffle",
        "write",
        "addresses",
        "reserve",
        "indices",
        "commit",
        "cleanup",
    ],
    "merge": ["indices", "commit"],
}


def run(job, uri, engine, **options):
    """A recluster has several rounds, so that it goes through every phase."""
    options |= {"shuffle_budget": "60KB"} if job == "recluster" else {}
    return getattr(others, job)(uri, engine=engine, **options)


def once_at(actions):
    """An `on_progress` that does each phase's action once, after its first step if it has many.

    It empties `actions`.
    """

    def on_progress(progress):
        if progress.phase in actions and progress.done == (progress.total > 1):
            actions.pop(progress.phase)()

    return on_progress


def _role(process):
    """Ray titles a worker `ray::IDLE`, `ray::task` or `ray::Actor.method`."""
    title = "".join(process.cmdline()[:1])
    name = title.removeprefix("ray::").split(".")[0].strip()
    if title.startswith("ray::") and not name.endswith("Agent"):
        return {"Coordinator": "coordinator", "Committer": "committer"}.get(name, "worker")
    return None


def find(role):
    """Every "worker", the "coordinator" or the "committer", once there is one."""
    for _ in range(600):
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (_role(process) == role)
        if found:
            return found
        time.sleep(0.05)
    raise AssertionError(f"no {role} is running")


def kill(role):
    _kill_all(find(role))


def _kill_all(victims):
    for process in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def two_nodes():
    """A head without CPUs and one node for tasks. Yields a call that kills and replaces it."""

    def replace_node():
        for node in list(cluster.worker_nodes):
            cluster.remove_node(node, allow_graceful=False)
        clusters.add_worker(cluster, cpus=2)

    with clusters.head_without_cpus() as cluster, clusters.connected(cluster):
        replace_node()
        yield replace_node


@contextlib.contextmanager
def driver(job, uri, engine, phase):
    """Another process, which waits at the phase for a line on its input. It ends with the block."""
    command = [sys.executable, __file__, job, str(uri), engine, phase]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        started, folders = [], []
        try:
            folders = json.loads(next(line for line in process.stdout if line.startswith(b'["')))
            started = psutil.Process(process.pid).children(recursive=True)
            yield process
        finally:
            process.kill()
            _kill_all(started)
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)


def _drive(job, uri, engine, phase):
    def wait():
        print(json.dumps(folders), flush=True)
        sys.stdin.readline()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    local_ray.confine()
    folders = [os.environ["HOME"]]
    if engine == "ray":
        local_ray.start_ray(num_cpus=2, object_store_memory=100 << 20)
    assert run(job, uri, engine, on_progress=once_at({phase: wait})).ok


if __name__ == "__main__":
    _drive(*sys.argv[1:])
