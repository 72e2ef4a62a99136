"""Time raylance.merge_indices beside stock optimize_indices, for BITMAP and LABEL_LIST.

python scripts/bench_merge.py                      # every case
python scripts/bench_merge.py 'merge-BITMAP-1000-*' 'large-*'
"""

import argparse
import fnmatch
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import benchlib
import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raylance
from raylance import loopback

SEGMENTS = 26
ENGINES = ("ray", "local")
KEY_COUNTS = (16, 1_000, 100_000, 1_000_000)
QUERIES = 40


@dataclass(frozen=True)
class Case:
    work: str
    """`merge` and `large` start from 26 segments; `tail` from one, and 25 unindexed appends."""
    kind: str
    keys: int
    spread: str
    key_type: str
    rows: int = 10_400_000

    def __str__(self):
        return f"{self.work}-{self.kind}-{self.keys}-{self.spread}-{self.key_type}"

    def draw(self, rng, count):
        if self.spread == "uniform":
            keys = rng.integers(self.keys, size=count)
        else:  # Zipf's law, with the frequent keys adjacent
            keys = np.exp(rng.random(count) * np.log(self.keys + 1)).astype(np.int64) - 1
        if self.key_type == "int":
            return pa.array(keys)
        return pc.binary_join_element_wise("key-", pa.array(keys).cast(pa.string()), "")

    def batch(self, rng):
        count = self.rows // SEGMENTS
        if self.kind == "BITMAP":
            return pa.table({"key": self.draw(rng, count)})
        ends = np.concatenate([[0], np.cumsum(rng.integers(4, size=count))])
        return pa.table({"key": pa.ListArray.from_arrays(ends, self.draw(rng, ends[-1]))})

    def build(self, path):
        rng = np.random.default_rng(0)
        dataset = lance.write_dataset(self.batch(rng), path)
        dataset.create_scalar_index("key", self.kind)
        for _ in range(SEGMENTS - 1):
            dataset.insert(self.batch(rng))
            if self.work != "tail":
                dataset.optimize.optimize_indices(num_indices_to_merge=0)

    def filters(self):
        form = "key = {!r}" if self.kind == "BITMAP" else "array_has_any(key, [{!r}])"
        return [
            form.format(key) for key in self.draw(np.random.default_rng(1), QUERIES).to_pylist()
        ]


FORMS = list(product(("uniform", "skewed"), ("int", "string")))
TWO_FORMS = [("uniform", "int"), ("skewed", "string")]
CASES = [
    *(Case("merge", "BITMAP", keys, *form) for keys in KEY_COUNTS for form in FORMS),
    *(Case("merge", "LABEL_LIST", keys, *form) for keys in KEY_COUNTS for form in TWO_FORMS),
    *(Case("tail", "BITMAP", keys, *form) for keys in KEY_COUNTS for form in TWO_FORMS),
    Case("large", "BITMAP", 16, "uniform", "int", 500_000_020),
    Case("large", "BITMAP", 1_000, "skewed", "int", 500_000_020),
]


def merge(path, engine):
    if engine == "stock":
        lance.dataset(path).optimize.optimize_indices(num_indices_to_merge=SEGMENTS)
    else:
        raylance.merge_indices(path, engine=engine)


def query(path, filters):
    """Stock Lance's counts on a table just opened, and the seconds that they all took."""
    dataset = lance.dataset(path)
    (index,) = dataset.describe_indices()
    assert len(index.segments) == 1
    return benchlib.timed(lambda: [dataset.count_rows(where) for where in filters])


def measure(case, table):
    """One row of results. A short merge is repeated, and its median counts."""
    seconds, queries, counts, peaks = {}, {}, {}, {}
    for engine in (*ENGINES, "stock"):
        times, query_times = [], []
        while len(times) < 5 and sum(times) < 2:
            with benchlib.copy_of(table) as copy:
                if case.work == "large":  # sampling would disturb the short runs
                    with benchlib.PeakMemory(0.1) as memory:
                        times.append(benchlib.timed(merge, copy, engine)[0])
                    peaks[engine] = memory.largest >> 20
                else:
                    times.append(benchlib.timed(merge, copy, engine)[0])
                if engine != "ray":  # the same file as the local engine's
                    elapsed, counts[engine] = query(copy, case.filters())
                    query_times.append(elapsed)
        seconds[engine], queries[engine] = statistics.median(times), query_times
    assert counts["local"] == counts["stock"], f"{case}: the two indices disagree"
    return [
        case,
        f"{seconds['stock']:.3f}",
        *(
            f"{seconds[engine]:.3f} ({seconds['stock'] / seconds[engine]:.1f}x)"
            for engine in ENGINES
        ),
        " / ".join(f"{statistics.median(queries[e]) * 1000:.0f}" for e in ("stock", "local")),
        " / ".join(str(peaks[engine]) for engine in ENGINES) if peaks else "",
    ]


def warm_up():
    """Start Ray, and have every process import its modules and load its kernels."""
    loopback.start_ray()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table")
        replace(CASES[0], work="tail", keys=100_000, rows=2_600_000).build(table)
        for engine in (*ENGINES, "ray", "ray", "stock"):
            with benchlib.copy_of(table) as copy:
                merge(copy, engine)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases to run, as globs")
    parser.add_argument("--tables", type=Path, default=Path(tempfile.gettempdir(), "bench-bitmap"))
    parser.add_argument("--build-only", action="store_true", help="write the tables, time nothing")
    arguments = parser.parse_args()
    cases = [c for c in CASES if any(fnmatch.fnmatch(str(c), p) for p in arguments.patterns)]
    if not cases:
        parser.error(f"no case matches; they are {', '.join(map(str, CASES))}")
    tables = [benchlib.cached(arguments.tables / str(case), case.build) for case in cases]
    if arguments.build_only:
        return
    warm_up()
    rows = []
    for case, table in zip(cases, tables, strict=True):
        rows.append(measure(case, table))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    benchlib.print_table(
        "Seconds for one call, commit included",
        [
            "Case",
            "Stock",
            "Ray",
            "Local",
            f"{QUERIES} cold queries, ms: Lance's / ours",
            "Largest process, MiB: Ray / local",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
