"""The time that each kind of index adds to `recluster`, and to stock `compact_files`.

python scripts/bench remap --cache /tmp/bench

Both jobs run with and without the index, on narrow rows. `recluster` needs a vector index for its
key, so both always have one, and the vector index that is measured is on a second column.
"""

from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raylance
from bench.harness import (
    cached,
    cached_copy,
    compact,
    median_on_copies,
    median_seconds,
    print_table,
    replaced,
    sized,
    warm_up,
)

FRAGMENTS = 26


def vectors(rng, count, dimensions=32):
    values = rng.standard_normal(count * dimensions, dtype=np.float32)
    return pa.FixedSizeListArray.from_arrays(values, dimensions)


def lists(values, length):
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length), values)


def sentences(rng, count):
    words = pa.array(rng.zipf(1.2, count * 10) % 50_000).cast(pa.string())
    return pc.binary_join(lists(words, 10), " ")


# For each kind: its share of the rows, and its column's values.
KINDS = {
    "IVF_PQ": (0.5, vectors),
    "BITMAP": (1, lambda rng, count: rng.integers(1_000, size=count)),
    "LABEL_LIST": (1, lambda rng, count: lists(rng.integers(1_000, size=3 * count), 3)),
    "BTREE": (1, lambda rng, count: rng.integers(1 << 40, size=count)),
    "INVERTED": (0.2, sentences),
}


def write_table(path, rows, values):
    rng = np.random.default_rng(0)
    table = pa.table({"v": vectors(rng, rows, 4), "x": values(rng, rows)})
    dataset = lance.write_dataset(table, path, max_rows_per_file=-(-rows // sized(FRAGMENTS, 2)))
    dataset.create_index("v", "IVF_FLAT", num_partitions=sized(64, 2))
    dataset.update_config({"lance.compaction.index_remap_mode": "compact"})  # the fastest


def add_index(dataset, kind):
    if kind == "IVF_PQ":
        dataset.create_index(
            "x", kind, num_partitions=sized(256, 2), num_sub_vectors=8, max_iters=5
        )
    else:
        dataset.create_scalar_index("x", kind)


def index_seconds(path):
    """Time a recluster's index phase alone: the whole job varies by more than an index adds."""
    return raylance.recluster(path, "v", engine="local").seconds["indices"]


def measure(kind, args):
    share, values = KINDS[kind]
    rows = int(share * args.rows)
    name = args.cache / f"remap-{kind}-{rows}"
    plain = cached(f"{name}-plain.lance", partial(write_table, rows=rows, values=values))
    indexed = cached_copy(plain, f"{name}.lance", partial(add_index, kind=kind))
    median_on_copies(indexed, index_seconds, 1)  # loads this kind's code
    stock = [median_seconds(path, compact, args.repeat) for path in (plain, indexed)]
    ours = [median_on_copies(path, index_seconds, args.repeat) for path in (plain, indexed)]
    cells = [f"{before:.2f} -> {after:.2f}" for before, after in (stock, ours)]
    added = [after - before for before, after in (stock, ours)]
    faster = f"{added[0] / added[1]:.1f}x" if min(added) > 0 else "within noise"
    return [kind, f"{rows:,}", cells[0], added[0], cells[1], added[1], faster]


def add_arguments(parser):
    parser.add_argument("--index", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rows", type=int, default=sized(10_400_000, 1_000))


def run(args):
    # Side by side, the second index would hide behind the key's, on a core that that leaves idle.
    with replaced("raylance.runtime.engine.INDICES_AT_ONCE", 1):
        warm_up(index_seconds)
        rows = [measure(kind, args) for kind in args.index]
    header = ["index", "rows", "compact_files", "added", "recluster's index phase", "added"]
    print_table("Median seconds without -> with the index, on threads", [*header, "faster"], rows)
