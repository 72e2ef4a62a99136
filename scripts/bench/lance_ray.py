"""Compaction and index upkeep on Ray, beside lance-ray's.

lance-ray does not import beside pylance 15, so it gets an environment of its own in the cache.
Each side has a process and a Ray to itself, warmed up on a tiny table, and runs with its defaults.
"""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
from functools import partial

import lance
import uv

import raylance
from bench import harness, tables
from bench.harness import say_left_out, start_ray, timed

PACKAGES = ["lance-ray==0.5.0", "pylance==12.*", f"ray=={importlib.metadata.version('ray')}"]
TABLES = {"small": tables.lancedb_defaults, "large": tables.mixture}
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
START_RAY = "ray.init(address='local', include_dashboard=False, logging_level='ERROR')"


def lance_ray_python(cache):
    python = cache / "lance-ray-env/bin/python"
    steps = [] if python.exists() else [["venv", "--python", sys.executable, python.parents[1]]]
    for step in [*steps, ["pip", "install", "--python", python, *PACKAGES]]:
        subprocess.run([uv.find_uv_bin(), "--quiet", *step], check=True)
    return python


@contextlib.contextmanager
def timer(side, cache):
    """Yield `seconds(call, uri)` for one side."""
    if harness.is_tiny:
        start_ray()
        yield lambda call, uri: timed(exec, call, {"raylance": raylance, "uri": uri})[0]
        return
    python = sys.executable if side == "raylance" else lance_ray_python(cache)
    setup = f"import os, {side.replace('-', '_')}, ray; {START_RAY}"
    with harness.timer_process(python, setup) as seconds:
        yield seconds


def prepare(work, path):
    """Compaction finds a fifth of the rows deleted, and index upkeep a tenth more rows."""
    dataset = lance.dataset(path)
    if work == "compaction":
        dataset.delete("id % 5 = 0")
    else:
        dataset.insert(dataset.head(dataset.count_rows() // 10))
    harness.flush_writes()


def check(work, dataset, rows):
    """Check the result, so that neither side wins by leaving the work undone."""
    assert dataset.count_rows() == rows
    assert dataset.stats.index_stats("v_idx")["num_unindexed_rows"] == 0
    assert len(dataset.describe_indices()[0].segments) == 1 or work == "compaction"
    assert dataset.stats.dataset_stats()["num_deleted_rows"] == 0


def checked_seconds(seconds, side, work, path):
    prepare(work, path)
    rows = lance.dataset(path).count_rows()
    taken = seconds(CALLS[side][work], str(path))
    check(work, lance.dataset(path), rows)
    print(side, work, f"{rows:,} rows: {taken:.2f}", file=sys.stderr)
    return taken


def measure(side, paths, args):
    medians = {}
    with timer(side, args.cache) as seconds:
        for work in CALLS[side]:
            once = partial(checked_seconds, seconds, side, work)
            harness.warm_up(once)
            for size, path in paths.items():
                medians[work, size] = harness.median_on_copies(path, once, args.repeat)
    return medians


def add_arguments(parser):
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))


def run(args):
    paths = {size: TABLES[size](args.cache) for size in args.tables}
    if harness.is_tiny:
        say_left_out("lance-ray and its environment; raylance runs in this process, on both sides")
    theirs = measure(harness.sized("lance-ray", "raylance"), paths, args)
    ours = measure("raylance", paths, args)
    harness.print_table(
        f"Seconds on {os.cpu_count()} cores, median of {args.repeat}",
        ["Work", "Table", "lance-ray", "raylance", "Speed-up"],
        [[*case, theirs[case], ours[case], theirs[case] / ours[case]] for case in ours],
    )
