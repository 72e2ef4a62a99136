"""The same calls at several git revisions of raylance, which take turns on the same tables."""

import compileall
import contextlib
import fnmatch
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import bench_btree
import bench_merge
import bench_tables
import lance
import numpy as np
import pyarrow as pa
from benchlib import argument_parser, cached, copy_of, print_table

import raylance

CHECKOUT = Path(raylance.__file__).parents[1]
# It inherits the loopback settings, and uses only the public API, which all revisions share.
WORKER = """
import json, os, sys, time
import raylance
assert raylance.__file__.startswith(os.getcwd())
replies, sys.stdout, engine = sys.stdout, sys.stderr, sys.argv[1]
if engine == "ray":
    import ray
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
for line in sys.stdin:
    call, path, options = json.loads(line)
    start = time.perf_counter()
    assert getattr(raylance, call)(path, engine=engine, **options).ok
    print(time.perf_counter() - start, file=replies, flush=True)
"""


def changed(name, base, change):
    """A cached copy of a table, to which `change` was done."""

    def build(folder, path):
        with copy_of(base(folder)) as copy:
            change(lance.dataset(copy))
            copy.rename(path)

    return lambda folder: cached(folder / f"{name}.lance", partial(build, folder))


def deleted(name, base):
    return changed(f"{name}-deleted", base, lambda dataset: dataset.delete("id % 7 = 0"))


def grow(dataset):
    more = dataset.head(dataset.count_rows() // 10)
    raylance.recluster(dataset, "v", engine="local")
    lance.write_dataset(more, dataset.uri, mode="append", max_rows_per_file=len(more) // 5)


def documents(folder):
    """500,000 texts of 20 words by Zipf's law, with a full-text index."""

    def build(path):
        rng, rows = np.random.default_rng(0), 500_000
        words = pa.array(rng.zipf(1.3, 20 * rows) % 50_000).cast(pa.string())
        lists = pa.ListArray.from_arrays(np.arange(rows + 1) * 20, words)
        text, price = pa.compute.binary_join(lists, " "), rng.random(rows)
        data = pa.table({"id": np.arange(rows), "price": price, "text": text})
        dataset = lance.write_dataset(data, path, max_rows_per_file=rows // 20)
        dataset.create_scalar_index("text", "INVERTED")

    return cached(folder / "documents.lance", build)


def graphs(dataset):
    dataset.create_index("v", "IVF_HNSW_SQ", num_partitions=21, replace=True)


def tiny_fragments(folder):
    def build(path):
        data = pa.table({"id": np.arange(100_000)})
        lance.write_dataset(data, path, max_rows_per_file=10).create_scalar_index("id", "BTREE")

    return cached(folder / "tiny-fragments.lance", build)


def merge_table(name):
    (case,) = (case for case in bench_merge.CASES if str(case) == name)
    return lambda folder: cached(folder / name, case.build)


def btree(folder):
    name = "string-uniform"
    return cached(folder / f"btree-{name}", lambda path: bench_btree.build(path, name, 10**7))


MIXTURE, LANCEDB, EVENTS = bench_tables.mixture, bench_tables.lancedb_defaults, bench_tables.events
BY_VECTOR, BY_PRICE = ("recluster", {"by": "v"}), ("recluster", {"by": "price"})
OPTIMIZE, MERGE = ("optimize", {}), ("merge_indices", {})
CASES = {
    "recluster mixture": (MIXTURE, BY_VECTOR),
    "recluster mixture, in rounds": (
        MIXTURE,
        ("recluster", {"by": "v", "shuffle_budget": "72MiB"}),
    ),
    "recluster lancedb": (LANCEDB, BY_VECTOR),
    "recluster real": (bench_tables.real_embeddings, BY_VECTOR),
    "recluster documents": (documents, BY_PRICE),
    "merge BITMAP, 1,000 keys": (merge_table("merge-BITMAP-1000-uniform-int"), MERGE),
    "merge BITMAP, 100,000 keys": (merge_table("merge-BITMAP-100000-skewed-string"), MERGE),
    "merge BTREE": (btree, MERGE),
    "upkeep mixture, grown": (changed("mixture-grown", MIXTURE, grow), OPTIMIZE),
    "upkeep lancedb, grown": (changed("lancedb-grown", LANCEDB, grow), OPTIMIZE),
    "upkeep mixture, compaction": (MIXTURE, OPTIMIZE),
    "upkeep mixture, 14% deleted": (deleted("mixture", MIXTURE), OPTIMIZE),
    "upkeep events, compaction": (EVENTS, OPTIMIZE),
    "upkeep events, 14% deleted": (deleted("events", EVENTS), OPTIMIZE),
    "upkeep, idle": (tiny_fragments, ("optimize", {"target_rows_per_fragment": 10})),
    "dead entries: recluster documents": (deleted("documents", documents), BY_PRICE),
    "dead entries: recluster HNSW": (deleted("hnsw", changed("hnsw", LANCEDB, graphs)), BY_VECTOR),
}


@contextlib.contextmanager
def worker(revision, engine):
    """Yield a function that times a call in a process of that revision."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=CHECKOUT)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        compileall.compile_dir(Path(folder, "raylance"), quiet=1)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command, env = [sys.executable, "-c", WORKER, engine], os.environ | {"PYTHONPATH": folder}
        with subprocess.Popen(command, cwd=folder, env=env, **pipes) as process:

            def seconds(table, call, options):
                with copy_of(table) as copy:
                    print(json.dumps([call, str(copy), options]), file=process.stdin, flush=True)
                    return float(process.stdout.readline())

            yield seconds


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("revisions", nargs="+", help="the first is the baseline")
    parser.add_argument("--cases", nargs="+", default=["*"], help="globs")
    parser.add_argument("--engine", choices=["local", "ray"], default="local")
    args = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in args.cases)]
    tables, rows = {name: CASES[name][0](args.cache.resolve()) for name in names}, []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(worker(rev, args.engine)) for rev in args.revisions]
        for name, table in tables.items():
            runs = [
                [run(table, *CASES[name][1]) for run in workers] for _ in range(args.repeat + 1)
            ]
            medians = [statistics.median(seconds) for seconds in zip(*runs[1:], strict=True)]
            rows.append([name, *(f"{m:.3f} ({m / medians[0] - 1:+.0%})" for m in medians)])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table("Median seconds, after a first call", ["Case", *args.revisions], rows)


if __name__ == "__main__":
    main()
