"""`optimize` on tenant buckets under upserts and deletes, beside LanceDB's `table.optimize()`.

The table has LanceDB's default vector and full-text indices, a BITMAP on `tenant` and a BTREE on
`id`. In each round some rows are replaced, half as many are added, and a quarter as many deleted.

Shapes:
  zipf    200 tenants of Zipf sizes. Any row may change.
  bursts  1,000 tenants of log-normal sizes. In each round 30 of them change, and 10 are new.
  few     20 tenants of one size. Any row may change.
"""

import sys
from datetime import timedelta
from pathlib import Path

import lance
import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import FTS, Bitmap, BTree, IvfPq

import raylance
from bench.harness import cached, copy_of, print_table, sized, timed
from raylance.cli.sample_table import mixture

WORDS, WORDS_IN_A_ROW = 5_000, 40
SHAPES = {
    "zipf": lambda rng: 1 / np.arange(1, 201),
    "bursts": lambda rng: rng.lognormal(0, 1.5, 1_000),
    "few": lambda rng: np.ones(20),
}


class Writer:
    """Makes the same rows and changes for each contender."""

    def __init__(self, shape, rows, change):
        self.rng, self.is_bursty = np.random.default_rng(0), shape == "bursts"
        self.changed = max(round(change * rows), 4)
        self.vectors = next(mixture(2 * rows, sized(256, 16), 2 * rows))["v"]
        weights = SHAPES[shape](self.rng)
        self.tenant_of = self.rng.choice(len(weights), rows, p=weights / weights.sum())
        self.live = np.arange(rows)
        self.first_rows = self.rows(self.live)

    def rows(self, ids):
        ranks = (WORDS ** self.rng.random((len(ids), WORDS_IN_A_ROW))).astype(int)  # Zipf's law
        return pa.table(
            {
                "id": ids,
                "tenant": [f"tenant-{number}" for number in self.tenant_of[ids]],
                "text": [" ".join(f"w{rank}" for rank in row) for row in ranks.tolist()],
                "v": self.vectors.take(self.rng.integers(len(self.vectors), size=len(ids))),
            }
        )

    def write_round(self, table):
        rng, active, joining = self.rng, self.live, self.tenant_of
        if self.is_bursty:
            busy = self.tenant_of[rng.choice(self.live, 30)]
            active = self.live[np.isin(self.tenant_of[self.live], busy)]
            joining = self.tenant_of.max() + 1 + np.arange(10)
        replaced, deleted = np.split(
            rng.permutation(active)[: self.changed + self.changed // 4], [self.changed]
        )
        added = len(self.tenant_of) + np.arange(self.changed // 2)
        self.tenant_of = np.append(self.tenant_of, rng.choice(joining, len(added)))
        self.live = np.append(np.setdiff1d(self.live, deleted), added)
        upsert = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        upsert.execute(self.rows(np.append(replaced, added)))
        table.delete(f"id IN ({', '.join(map(str, [-1, *deleted]))})")


def open_table(path):
    return lancedb.connect(path.parent).open_table(path.stem)


def recluster(path):
    raylance.recluster(path, "v", bucket_by="tenant", engine="local")


def build(path, rows):
    table = lancedb.connect(path.parent).create_table(path.stem, rows)
    vector = IvfPq(**sized({}, {"num_partitions": 2, "max_iterations": 1}))
    for column, config in {"v": vector, "text": FTS(), "tenant": Bitmap(), "id": BTree()}.items():
        table.create_index(column, config=config)
    recluster(path)


def cold_requests(path, queries):
    """The mean requests of a hybrid query within one tenant, each from opening the table."""
    requests = []
    for query in queries:
        dataset = lance.dataset(path, block_size=65536)  # merges reads as on S3
        within = {"filter": f"tenant = '{query['tenant']}'", "prefilter": True}
        nearest = {"column": "v", "q": query["v"], "k": 10, "nprobes": 20}
        dataset.to_table(["id", "text", "_distance"], nearest=nearest, **within)
        words = " ".join(query["text"].split()[:3])
        dataset.to_table(["id", "text", "_score"], full_text_query=words, limit=10, **within)
        requests.append(dataset.io_stats_incremental().read_iops)
    return np.mean(requests)


def layout(path, queries):
    return np.array([len(lance.dataset(path).get_fragments()), cold_requests(path, queries)])


def freshly_sorted(path, queries):
    """The layout after a sort of every row, with one segment for each index."""
    with copy_of(path) as copy:
        raylance.recluster(copy, [], engine="local")
        recluster(copy)
        return layout(copy, queries)


def file_sizes(path):
    return {file: file.stat().st_size for file in Path(path).rglob("*") if file.is_file()}


def keep_up(base, writer, upkeep, rounds, look):
    """Return upkeep's seconds and the bytes of the files that it left. Call `look` after each."""
    seconds, written = 0, 0
    with copy_of(base) as path:
        for number in range(1, rounds + 1):
            writer.write_round(open_table(path))
            before = file_sizes(path)
            seconds += timed(upkeep, path)[0]
            written += sum(size for file, size in file_sizes(path).items() if file not in before)
            lance.dataset(path).cleanup_old_versions(timedelta(0))
            look(path, number)
    return seconds, written


def add_arguments(parser):
    parser.add_argument("--shape", choices=SHAPES, default="zipf")
    parser.add_argument("--rows", type=int, default=sized(40_000, 600))
    parser.add_argument("--rounds", type=int, default=sized(45, 1))
    parser.add_argument("--change", type=float, default=0.01, help="the share replaced in a round")


def run(args):
    def new_writer():
        return Writer(args.shape, args.rows, args.change)

    rows = new_writer().first_rows
    base = cached(args.cache / f"tenants-{args.shape}-{args.rows}.lance", lambda p: build(p, rows))
    queries, seen, fresh = rows[: sized(5, 1)].to_pylist(), [], []

    def look(path, number):
        seen.append(layout(path, queries))
        if number == args.rounds:
            fresh.append(freshly_sorted(path, queries))
        print(number, *seen[-1], file=sys.stderr, flush=True)

    def look_at_the_end(path, number):
        if number == args.rounds:
            last.append(layout(path, queries))

    def ours(path):
        assert raylance.optimize(path, engine="local").ok

    last = []
    costs = [
        keep_up(base, new_writer(), ours, args.rounds, look),
        keep_up(
            base, new_writer(), lambda p: open_table(p).optimize(), args.rounds, look_at_the_end
        ),
    ]
    layouts = {
        "freshly sorted": fresh[0],
        "optimize, last round": seen[-1],
        "optimize, mean": np.mean(seen, axis=0),
        "optimize, worst": np.max(seen, axis=0),
        "stock, last round": last[0],
    }
    print_table(
        f"{args.shape}: {args.rows:,} rows, {args.rounds} rounds that replace {args.change:.1%}",
        ["Table", "Fragments", "Cold hybrid requests"],
        [
            [name, *(f"{n:.0f} ({n / f:.2f}x)" for n, f in zip(figures, fresh[0], strict=True))]
            for name, figures in layouts.items()
        ],
    )
    print_table(
        "Upkeep in all rounds",
        ["Upkeep", "Seconds", "MB written", "Of stock's"],
        [
            [name, seconds, written / 1e6, f"{written / costs[1][1]:.2f}x"]
            for name, (seconds, written) in zip(["optimize", "stock"], costs, strict=True)
        ],
    )
