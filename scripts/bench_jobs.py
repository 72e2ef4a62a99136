"""What a call costs as a Ray job, start-up included, beside stock Lance submitted in the same way.

python scripts/bench_jobs.py --cache /tmp/bench

The cluster is on this machine: a head without CPUs, and one worker node that has them all. A time
runs from the job's submission to its end. Every job starts its own processes.
"""

import os
import shlex
import shutil
import statistics
import sys
import time
from pathlib import Path

import bench_tables
import lance
from benchlib import argument_parser, cached, copy_of, print_table

import raylance
from raylance.cli.sample_table import mixture

SCRIPTS = Path(__file__).resolve().parent
sys.path.append(str(SCRIPTS.parent / "tests/support"))

import clusters  # noqa: E402

SIZES = {"small": (20_000, 64), "large": (None, 256)}
_OPEN = "import sys, lance; table = lance.dataset(sys.argv[1]).optimize"
STOCK = {
    "recluster": f"import sys, pathlib; sys.path.append({str(SCRIPTS)!r}); import bench_recluster;"
    "bench_recluster.stock_route(pathlib.Path(sys.argv[1]))",
    "merge-indices": f"{_OPEN}; table.optimize_indices(num_indices_to_merge=100)",
    "optimize": f"{_OPEN}; table.compact_files(); table.optimize_indices()",
}


def grown(base):
    """Reclustered, and then five appends of 2%, of which four have index segments of their own."""

    def build(path):
        raylance.recluster(shutil.copytree(base, path, copy_function=os.link), "v", engine="local")
        dataset = lance.dataset(path)
        rows, dimensions = dataset.count_rows() // 50, dataset.schema.field("v").type.list_size
        for number, batch in enumerate(mixture(5 * rows, dimensions, rows)):
            dataset.insert(batch)
            if number < 4:
                dataset.optimize.optimize_indices(num_indices_to_merge=0)

    return cached(base.with_stem(f"{base.stem}-grown"), build)


def job_seconds(client, *arguments):
    job = client.submit_job(entrypoint=shlex.join(map(str, [sys.executable, *arguments])))
    while not (info := client.get_job_info(job)).status.is_terminal():
        time.sleep(0.2)
    assert info.driver_exit_code == 0, client.get_job_logs(job)
    return (info.end_time - info.start_time) / 1000


def compare(client, call, path, repeat):
    def median(*arguments):
        seconds = []
        for _ in range(repeat):
            with copy_of(path) as copy:
                seconds.append(job_seconds(client, *arguments, copy))
        return statistics.median(seconds)

    ours = ["-m", "raylance", call, *(["--by", "v"] if call == "recluster" else [])]
    return [median(*ours), median(*ours, "--engine", "local"), median("-c", STOCK[call])]


def main():
    from ray.job_submission import JobSubmissionClient

    parser = argument_parser(__doc__)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--call", nargs="+", choices=STOCK, default=list(STOCK))
    args = parser.parse_args()
    bases = {size: bench_tables.mixture(args.cache.resolve(), *SIZES[size]) for size in args.size}
    paths = {
        (size, call): base if call == "recluster" else grown(base)
        for size, base in bases.items()
        for call in args.call
    }
    with clusters.head_without_cpus(takes_jobs=True) as cluster:
        cluster.add_node(num_cpus=os.cpu_count(), object_store_memory=4 << 30)
        client = JobSubmissionClient(f"http://{cluster.webui_url}")
        idle = min(job_seconds(client, "-c", "pass") for _ in range(2))
        rows = [[*case, *compare(client, case[1], p, args.repeat)] for case, p in paths.items()]
    header = ["table", "call", "on Ray", "--engine local", "stock Lance"]
    print_table(f"Seconds. A job that does nothing takes {idle:.2f}.", header, rows)


if __name__ == "__main__":
    main()
