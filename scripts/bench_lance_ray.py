"""Compaction and index upkeep on Ray, beside lance-ray's.

lance-ray does not import beside pylance 15, so it gets an environment of its own in the cache.
Each side has a process and a Ray to itself, warmed up on a tiny table, and runs with its defaults.
"""

import contextlib
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys

import bench_tables
import benchlib
import lance
import uv

from raylance.cli import local_ray

PACKAGES = ["lance-ray==0.5.0", "pylance==12.*", f"ray=={importlib.metadata.version('ray')}"]
TABLES = {"small": bench_tables.lancedb_defaults, "large": bench_tables.mixture}
CALLS = {
    "lance-ray": {
        "compaction": "lance_ray.compact_files(uri, num_workers=os.cpu_count())",
        "index upkeep": "lance_ray.optimize_indices(uri)",
    },
    "raylance": {
        "compaction": "raylance.optimize(uri, engine='ray')",
        "index upkeep": "raylance.merge_indices(uri, engine='ray')",
    },
}
# Times each call that it is sent. It inherits the settings that keep Ray on this machine.
TIMER = """
import json, os, runpy, sys, time

replies, sys.stdout = sys.stdout, sys.stderr
globals()[sys.argv[1]] = __import__(sys.argv[1])
runpy.run_path(sys.argv[2])["start_ray"]()
for line in sys.stdin:
    call, uri = json.loads(line)
    start = time.perf_counter()
    eval(call)
    print(time.perf_counter() - start, file=replies, flush=True)
"""


def lance_ray_python(cache):
    python = cache / "lance-ray-env/bin/python"
    steps = [] if python.exists() else [["venv", "--python", sys.executable, python.parents[1]]]
    for step in [*steps, ["pip", "install", "--python", python, *PACKAGES]]:
        subprocess.run([uv.find_uv_bin(), "--quiet", *step], check=True)
    return python


@contextlib.contextmanager
def timer(python, side):
    command = [python, "-c", TIMER, side.replace("-", "_"), local_ray.__file__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def seconds(work, path):
            prepare(work, path)
            rows = lance.dataset(path).count_rows()
            print(json.dumps([CALLS[side][work], str(path)]), file=child.stdin, flush=True)
            taken = float(child.stdout.readline())
            check(work, lance.dataset(path), rows)
            return taken

        yield seconds


def prepare(work, path):
    """Compaction finds a fifth of the rows deleted, and index upkeep a tenth more rows."""
    dataset = lance.dataset(path)
    if work == "compaction":
        dataset.delete("id % 5 = 0")
    else:
        dataset.insert(dataset.head(dataset.count_rows() // 10))
    os.sync()


def check(work, dataset, rows):
    """So that neither side wins by leaving the work undone."""
    assert dataset.count_rows() == rows
    assert dataset.stats.index_stats("v_idx")["num_unindexed_rows"] == 0
    assert len(dataset.describe_indices()[0].segments) == 1 or work == "compaction"
    assert dataset.stats.dataset_stats()["num_deleted_rows"] == 0


def measure(python, side, paths, repeat):
    medians = {}
    with timer(python, side) as seconds:
        for work in CALLS[side]:
            benchlib.warm_up(lambda path, work=work: seconds(work, path))
            for size, path in paths.items():
                runs = []
                for _ in range(repeat):
                    with benchlib.copy_of(path) as copy:
                        runs.append(seconds(work, copy))
                medians[work, size] = statistics.median(runs)
                print(side, work, size, *(f"{run:.2f}" for run in runs), file=sys.stderr)
    return medians


def main():
    parser = benchlib.argument_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()
    paths = {size: TABLES[size](arguments.cache) for size in arguments.tables}
    theirs = measure(lance_ray_python(arguments.cache), "lance-ray", paths, arguments.repeat)
    ours = measure(sys.executable, "raylance", paths, arguments.repeat)
    benchlib.print_table(
        f"Seconds on {os.cpu_count()} cores, median of {arguments.repeat}",
        ["Work", "Table", "lance-ray", "raylance", "Speed-up"],
        [[*case, theirs[case], ours[case], theirs[case] / ours[case]] for case in ours],
    )


if __name__ == "__main__":
    main()
