"""A table's storage under one-row commits, with regular upkeep and a retention of zero."""

import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import raylance
from bench.harness import print_table, sized, timed


def make_rows(count, dimensions):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(64, dimensions))[rng.integers(64, size=count)]
    vectors += rng.normal(size=vectors.shape)
    words = rng.zipf(1.3, (count, 20)) % 20_000
    return pa.table(
        {
            "id": np.arange(count),
            "v": pa.FixedSizeListArray.from_arrays(vectors.astype("f4").ravel(), dimensions),
            "text": [" ".join(f"w{word}" for word in row) for row in words],
            "label": [f"label {label}" for label in rng.integers(20, size=count)],
        }
    )


def write_indexed(path, rows):
    dataset = lance.write_dataset(rows, path)
    dataset.create_index("v", "IVF_PQ", num_sub_vectors=rows["v"].type.list_size // 16)
    for column, kind in (("text", "INVERTED"), ("id", "BTREE"), ("label", "BITMAP")):
        dataset.create_scalar_index(column, kind)
    return dataset


def stored_bytes(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def ours(path):
    report = raylance.optimize(path, retention=0, engine="local")
    assert report.ok, report


def stock(path):
    """What LanceDB's `table.optimize()` does, in its order."""
    lance.dataset(path).optimize.compact_files()
    lance.dataset(path).cleanup_old_versions(timedelta(0))
    lance.dataset(path).optimize.optimize_indices()


def churn(path, rows, args, upkeep):
    """Return the seconds of upkeep, and the worst storage for each live byte in the last half."""
    dataset, seconds, worst = write_indexed(path, rows[: args.rows]), 0, 0
    if args.by:
        raylance.recluster(path, args.by, engine="local")
    rng, count = np.random.default_rng(1), args.rows
    for commit in range(1, args.commits + 1):
        if rng.random() < args.updates:
            dataset.update({"label": "'changed'"}, f"id = {rng.integers(count)}")
        else:
            dataset.insert(rows[count : (count := count + 1)])
        if commit % args.every == 0:
            seconds += timed(upkeep, path)[0]
            dataset, ratio = lance.dataset(path), stored_bytes(path) / rows[:count].nbytes
            worst = max(worst, ratio) if 2 * commit > args.commits else 0
            print(commit, f"{ratio:.2f}x", f"{seconds:.1f} s", file=sys.stderr, flush=True)
    assert sorted(dataset.to_table(["id"])["id"].to_pylist()) == list(range(count))
    return seconds, worst


def add_arguments(parser):
    parser.add_argument("--commits", type=int, default=sized(20_000, 10))
    parser.add_argument("--every", type=int, default=sized(100, 5), help="commits between calls")
    parser.add_argument("--rows", type=int, default=sized(1000, 300), help="at the start")
    parser.add_argument("--dimensions", type=int, default=sized(128, 16))
    parser.add_argument("--updates", type=float, default=0, help="their share of the commits")
    parser.add_argument("--by", help="a key to sort by")
    parser.add_argument("--stock", action="store_true", help="also run stock upkeep")


def compare(args):
    rows, results = make_rows(args.rows + args.commits, args.dimensions), []
    for name, upkeep in [("optimize", ours), ("stock", stock)][: 1 + args.stock]:
        with tempfile.TemporaryDirectory() as path, tempfile.TemporaryDirectory() as fresh:
            seconds, worst = churn(path, rows, args, upkeep)
            live, size = lance.dataset(path).to_table(), stored_bytes(path)
            write_indexed(fresh, live)
            references = (live.nbytes, stored_bytes(Path(fresh, "data")), stored_bytes(fresh))
            ratios = (f"{size / reference:.2f}x" for reference in references)
            results.append([name, seconds, size / 2**20, f"{worst:.2f}x", *ratios])
    header = ["Upkeep", "Seconds", "MiB", "Worst, to the rows' bytes", "Last, to the rows' bytes"]
    header += ["To fresh data files", "To a fresh table with indices"]
    print_table(f"{args.commits:,} one-row commits, upkeep every {args.every}", header, results)
