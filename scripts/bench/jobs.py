"""What a call costs as a Ray job, start-up included, beside stock Lance submitted in the same way.

python scripts/bench jobs --cache /tmp/bench

The cluster is on this machine: a head without CPUs, and one worker node that has them all. A time
runs from the job's submission to its end. Every job starts its own processes.
"""

import contextlib
import os
import shlex
import sys
import time
from functools import partial

import lance

from bench import SCRIPTS, harness, tables
from bench.harness import (
    median_on_copies,
    print_table,
    python,
    say_left_out,
    sized,
    start_ray,
    timed,
)
from raylance.cli.sample_table import mixture

SIZES = {"small": (20_000, 64), "large": (None, 256)}
_OPEN = "import sys, lance; table = lance.dataset(sys.argv[1]).optimize"
STOCK = {
    "recluster": f"import sys, pathlib; sys.path.append({str(SCRIPTS)!r});"
    "from bench.recluster import stock_route; stock_route(pathlib.Path(sys.argv[1]))",
    "merge-indices": f"{_OPEN}; table.optimize_indices(num_indices_to_merge=100)",
    "optimize": f"{_OPEN}; table.compact_files(); table.optimize_indices()",
}


def grown(base):
    """Reclustered, and then five appends of 2%, of which four have index segments of their own."""
    dataset = lance.dataset(base)
    rows = dataset.count_rows() // 50
    return tables.grown(base, mixture(5 * rows, tables.dimensions_of(dataset), rows), indexed=4)


def job_seconds(client, *arguments):
    job = client.submit_job(entrypoint=shlex.join(map(str, [sys.executable, *arguments])))
    while not (info := client.get_job_info(job)).status.is_terminal():
        time.sleep(0.2)
    assert info.driver_exit_code == 0, client.get_job_logs(job)
    return (info.end_time - info.start_time) / 1000


@contextlib.contextmanager
def job_timer():
    """Yield a function that runs Python with some arguments as a job, and returns the seconds."""
    import clusters
    from ray.job_submission import JobSubmissionClient

    if harness.is_tiny:
        say_left_out("the cluster and the submission of jobs, whose commands run in this process")
        start_ray()
        yield lambda *arguments: timed(python, *arguments)[0]
        return
    with clusters.head_without_cpus(takes_jobs=True) as cluster:
        cluster.add_node(num_cpus=os.cpu_count(), object_store_memory=4 << 30)
        yield partial(job_seconds, JobSubmissionClient(f"http://{cluster.webui_url}"))


def compare(seconds, call, path, repeat):
    def median(*arguments):
        return median_on_copies(path, partial(seconds, *arguments), repeat)

    ours = ["-m", "raylance", call, *(["--by", "v"] if call == "recluster" else [])]
    return [median(*ours), median(*ours, "--engine", "local"), median("-c", STOCK[call])]


def add_arguments(parser):
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--call", nargs="+", choices=STOCK, default=list(STOCK))


def run(args):
    bases = {size: tables.mixture(args.cache, *sized(SIZES[size], ())) for size in args.size}
    paths = {
        (size, call): base if call == "recluster" else grown(base)
        for size, base in bases.items()
        for call in args.call
    }
    with job_timer() as seconds:
        idle = min(seconds("-c", "pass") for _ in range(2))
        rows = [[*case, *compare(seconds, case[1], p, args.repeat)] for case, p in paths.items()]
    header = ["table", "call", "on Ray", "--engine local", "stock Lance"]
    print_table(f"Seconds. A job that does nothing takes {idle:.2f}.", header, rows)
