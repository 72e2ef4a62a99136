"""Time `verify` of each index of a table with a million rows in 20 fragments."""

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raylance
from bench import harness
from bench.harness import sized

SCALAR = [
    ("number", "BTREE"),
    ("word", "BITMAP"),
    ("tags", "LABEL_LIST"),
    ("text", "INVERTED"),
    ("word", "NGRAM"),
    ("id", "ZONEMAP"),
]


def build(path, rows):
    rng = np.random.default_rng(0)
    vocabulary = pa.array([rng.bytes(4).hex() for _ in range(sized(1000, 20))])

    def words(each):
        chosen = vocabulary.take(rng.integers(len(vocabulary), size=rows * each))
        return pa.ListArray.from_arrays(np.arange(rows + 1) * each, chosen)

    columns = {
        "id": np.arange(rows),
        "number": rng.integers(1 << 40, size=rows),
        "word": words(1).values,
        "tags": words(3),
        "text": pc.binary_join(words(5), " "),
        "v": pa.FixedSizeListArray.from_arrays(rng.standard_normal(rows * 32, np.float32), 32),
    }
    dataset = lance.write_dataset(pa.table(columns), path, max_rows_per_file=rows // sized(20, 2))
    for column, kind in SCALAR:
        dataset.create_scalar_index(column, kind, kind)
    dataset.create_index(
        "v", "IVF_PQ", "IVF_PQ", num_partitions=sized(64, 2), num_sub_vectors=4, max_iters=3
    )
    dataset.delete("id % 100 = 0")


def seconds(path, name, sample, repeat):
    runs = [
        harness.timed(raylance.verify, path, name, sample=sample, engine="local")
        for _ in range(repeat)
    ]
    if not runs[0][1].ok:
        raise RuntimeError(str(runs[0][1]))
    return np.median([time for time, _ in runs])


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=sized(1_000_000, 600))


def run(args):
    path = harness.cached(args.cache / f"verify-{args.rows}", lambda to: build(to, args.rows))
    rows = [
        [name or "all", *(seconds(path, name, sample, args.repeat) for sample in (False, True))]
        for name in [*(kind for _, kind in SCALAR), "IVF_PQ", None]
    ]
    harness.print_table("verify, seconds", ["index", "full", "sampled"], rows)
