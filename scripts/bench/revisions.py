"""The same calls at several git revisions of raylance, which take turns on the same tables."""

import compileall
import contextlib
import fnmatch
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raylance
from bench import btree, merge, tables
from bench.harness import cached, cached_copy, copy_of, print_table, sized, timer_process

CHECKOUT = Path(raylance.__file__).parents[1]
START_RAY = "import ray; ray.init(address='local', include_dashboard=False, log_to_driver=False)"


def changed(name, base, change):
    return lambda folder: cached_copy(base(folder), folder / f"{name}.lance", change)


def deleted(name, base):
    return changed(f"{name}-deleted", base, lambda dataset: dataset.delete("id % 7 = 0"))


def grow(dataset):
    more = dataset.head(dataset.count_rows() // 10)
    raylance.recluster(dataset, "v", engine="local")
    lance.write_dataset(more, dataset.uri, mode="append", max_rows_per_file=len(more) // 5)


def documents(folder):
    """500,000 texts of 20 words by Zipf's law, with a full-text index."""

    def build(path):
        rng, rows = np.random.default_rng(0), sized(500_000, 1_000)
        words = pa.array(rng.zipf(1.3, 20 * rows) % 50_000).cast(pa.string())
        lists = pa.ListArray.from_arrays(np.arange(rows + 1) * 20, words)
        text, price = pc.binary_join(lists, " "), rng.random(rows)
        data = pa.table({"id": np.arange(rows), "price": price, "text": text})
        dataset = lance.write_dataset(data, path, max_rows_per_file=rows // sized(20, 2))
        dataset.create_scalar_index("text", "INVERTED")

    return cached(folder / "documents.lance", build)


def graphs(dataset):
    dataset.create_index("v", "IVF_HNSW_SQ", num_partitions=21, replace=True)


def small_fragments(folder):
    build = partial(tables.write_small_fragments, count=sized(10_000, 10))
    return cached(folder / "tiny-fragments.lance", build)


def merge_table(name):
    (case,) = (case for case in merge.CASES if str(case) == name)
    return lambda folder: cached(folder / name, case.build)


def btree_table(folder):
    name = "string-uniform"
    return cached(
        folder / f"btree-{name}", lambda path: btree.build(path, name, sized(10**7, 3_000))
    )


MIXTURE, LANCEDB, EVENTS = tables.mixture, tables.lancedb_defaults, tables.events
BY_VECTOR, BY_PRICE = ("recluster", {"by": "v"}), ("recluster", {"by": "price"})
OPTIMIZE, MERGE = ("optimize", {}), ("merge_indices", {})
CASES = {
    "recluster mixture": (MIXTURE, BY_VECTOR),
    "recluster mixture, in rounds": (
        MIXTURE,
        ("recluster", {"by": "v", "shuffle_budget": "72MiB"}),
    ),
    "recluster lancedb": (LANCEDB, BY_VECTOR),
    "recluster real": (tables.real_embeddings, BY_VECTOR),
    "recluster documents": (documents, BY_PRICE),
    "merge BITMAP, 1,000 keys": (merge_table("merge-BITMAP-1000-uniform-int"), MERGE),
    "merge BITMAP, 100,000 keys": (merge_table("merge-BITMAP-100000-skewed-string"), MERGE),
    "merge BTREE": (btree_table, MERGE),
    "upkeep mixture, grown": (changed("mixture-grown", MIXTURE, grow), OPTIMIZE),
    "upkeep lancedb, grown": (changed("lancedb-grown", LANCEDB, grow), OPTIMIZE),
    "upkeep mixture, compaction": (MIXTURE, OPTIMIZE),
    "upkeep mixture, 14% deleted": (deleted("mixture", MIXTURE), OPTIMIZE),
    "upkeep events, compaction": (EVENTS, OPTIMIZE),
    "upkeep events, 14% deleted": (deleted("events", EVENTS), OPTIMIZE),
    "upkeep, idle": (small_fragments, ("optimize", {"target_rows_per_fragment": 10})),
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
        setup = "import os, raylance; assert raylance.__file__.startswith(os.getcwd())\n"
        setup += START_RAY if engine == "ray" else ""
        env = os.environ | {"PYTHONPATH": folder}
        with timer_process(sys.executable, setup, cwd=folder, env=env) as timer:

            def seconds(table, call, options):
                """Only the public API is used, which all revisions share."""
                code = f"assert raylance.{call}(uri, engine={engine!r}, **{options!r}).ok"
                with copy_of(table) as copy:
                    return timer(code, copy)

            yield seconds


def add_arguments(parser):
    parser.add_argument("revisions", nargs="+", help="the others are compared with the first")
    parser.add_argument("--cases", nargs="+", default=["*"], help="globs")
    parser.add_argument("--engine", choices=["local", "ray"], default="local")


def run(args):
    names = [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in args.cases)]
    paths, rows = {name: CASES[name][0](args.cache) for name in names}, []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(worker(rev, args.engine)) for rev in args.revisions]
        for name, table in paths.items():
            runs = [
                [time(table, *CASES[name][1]) for time in workers] for _ in range(args.repeat + 1)
            ]
            medians = [statistics.median(seconds) for seconds in zip(*runs[1:], strict=True)]
            rows.append([name, *(f"{m:.3f} ({m / medians[0] - 1:+.0%})" for m in medians)])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table("Median seconds, after a first call", ["Case", *args.revisions], rows)
