"""Every call beside its stock counterpart, on tables that nothing was tuned to.

Each is timed in a process that has made the call before, on threads and on Ray, and as a command,
start-up included. Stock Lance is timed in both ways too.
"""

import inspect
import sys

import lance
import numpy as np
import pyarrow as pa

import raylance
from bench import harness, tables
from bench.harness import (
    cached,
    median_seconds,
    print_table,
    python,
    say_left_out,
    sized,
    start_ray,
)
from raylance.cli.sample_table import mixture

# Rows, dimensions, fragments, further columns, and the vector index.
SHAPES = {
    "tiny": (5_000, 32, 5, 0, "IVF_PQ"),
    "small": (60_000, 96, 150, 0, "IVF_SQ"),
    "wide": (100_000, 48, 10, 120, "IVF_PQ"),
    "long vectors": (100_000, 1536, 8, 0, "IVF_RQ"),
    "many rows": (3_000_000, 24, 60, 0, "IVF_FLAT"),
}


def sizes(shape):
    rows, dimensions, fragments, width, kind = SHAPES[shape]
    return *sized((rows, dimensions, fragments, width), (600, 16, 3, min(width, 3))), kind


def batches(shape, count, rows):
    _, dimensions, _, width, _ = sizes(shape)
    for number, batch in enumerate(mixture(count * rows, dimensions, rows)):
        rng = np.random.default_rng(number)
        columns = {f"c{i}": rng.integers(10 ** (1 + i % 9), size=rows) for i in range(width)}
        user = pa.array(rng.zipf(1.3, rows) % 10**6).cast(pa.string())
        yield pa.record_batch(
            dict(zip(batch.schema.names, batch.columns, strict=True)) | columns | {"user": user}
        )


def written(folder, shape):
    rows, dimensions, fragments, _, kind = sizes(shape)

    def build(path):
        schema, size = next(batches(shape, 1, 1)).schema, rows // fragments
        dataset = lance.write_dataset(
            batches(shape, fragments, size), path, schema, max_rows_per_file=size
        )
        options = {"num_sub_vectors": dimensions // 8} if kind == "IVF_PQ" else {}
        dataset.create_index("v", kind, num_partitions=int(rows**0.5) // 8, max_iters=10, **options)
        dataset.create_scalar_index("user", "BTREE")

    return cached(folder / f"sweep-{shape.replace(' ', '-')}.lance", build)


def grown(base, shape):
    """Reclustered, and then five appends of 2%, of which three have segments of their own."""
    return tables.grown(base, batches(shape, 5, sizes(shape)[0] // 50), indexed=3)


# These four use no helper, since each one's source is also run as a script.
def stock_sort(path, by):
    """Sort, write anew, and index again. Only a PQ codebook is trained again."""
    old = lance.dataset(path)
    table, centroids = old.to_table(), np.stack(old.centroids(index_name="v_idx").to_numpy(False))
    if by == "v":
        vectors = table["v"].combine_chunks().values.to_numpy().reshape(len(table), -1)
        table = table.take((vectors @ centroids.T - (centroids**2).sum(1) / 2).argmax(1).argsort())
    new = lance.write_dataset(table if by == "v" else table.sort_by(by), f"{path}-sorted")
    kind = old.stats.index_stats("v_idx")["index_type"]
    options = {"num_sub_vectors": centroids.shape[1] // 8} if kind == "IVF_PQ" else {}
    new.create_index("v", kind, num_partitions=len(centroids), ivf_centroids=centroids, **options)
    new.create_scalar_index("user", "BTREE")


def stock_compact(path):
    lance.dataset(path).optimize.compact_files()


def stock_upkeep(path):
    lance.dataset(path).optimize.compact_files()
    lance.dataset(path).optimize.optimize_indices()


def stock_merge(path):
    lance.dataset(path).optimize.optimize_indices(num_indices_to_merge=100)


# Our call, its key, whether the table has grown, and stock Lance's way to the same end.
CALLS = {
    "recluster by vector": ("recluster", "v", False, stock_sort),
    "recluster by string": ("recluster", "user", False, stock_sort),
    "optimize, no key": ("optimize", None, False, stock_compact),
    "optimize, grown": ("optimize", None, True, stock_upkeep),
    "merge_indices": ("merge_indices", None, True, stock_merge),
    "verify": ("verify", None, True, None),
    "inspect": ("inspect", None, True, None),
}


def measure(path, name, key, stock, repeat):
    keys = [key] if key else []

    def warm(call):
        if not harness.is_tiny:
            median_seconds(path, call, 1)
        return median_seconds(path, call, repeat)

    def ours(engine):
        options = {} if name == "inspect" else {"engine": engine}
        return warm(lambda copy: getattr(raylance, name)(copy, *keys, **options))

    command = ["-m", "raylance", name.replace("_", "-"), *(f"--by={key}" for key in keys)]
    times = [
        ours("local"),
        ours("ray"),
        "",
        median_seconds(path, lambda c: python(*command, c), repeat),
        "",
    ]
    if stock:
        call = f"{stock.__name__}(*sys.argv[1:])"
        code = f"import sys, lance, numpy as np\n{inspect.getsource(stock)}{call}"
        times[2] = warm(lambda copy: stock(copy, *keys))
        times[4] = median_seconds(path, lambda copy: python("-c", code, copy, *keys), repeat)
    return times


def add_arguments(parser):
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--call", nargs="+", choices=CALLS, default=list(CALLS))


def run(args):
    if harness.is_tiny:
        say_left_out("the start-up of commands, which run in this process")
    start_ray()
    rows = []
    for shape in args.shape:
        base = written(args.cache, shape)
        for call in args.call:
            name, key, has_grown, stock = CALLS[call]
            path = grown(base, shape) if has_grown else base
            rows.append([shape, call, *measure(path, name, key, stock, args.repeat)])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Table", "Call", "Threads", "Ray", "Stock", "Command", "Stock, as a script"]
    print_table("Seconds", header, rows)
