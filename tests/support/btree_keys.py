"""Awkward keys of every type that a BTREE takes, and their order worked out in plain Python."""

import datetime
import math
import struct
from decimal import Decimal

import pyarrow as pa
from lance.indices import IndexConfig

PAGE_ROWS = 8
NAN, INF = math.nan, math.inf
FLOATS = [-NAN, -INF, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.5, INF, NAN]
PREFIX = "https://example.org/a/rather/long/path/"
STRINGS = [
    *["", "\0", "\0\0", "a", "a\0", "a\0b", "ab", "it's", "é", "\U0001f600", "z" * 300],
    *("abcdefghijklmnopq"[:length] + end for length in range(5, 17) for end in ("", "\0", "z")),
    *(PREFIX + end for end in ["", "1", "10", "2", PREFIX, PREFIX + "x"]),
]
BYTES = [text.encode() for text in STRINGS] + [b"\x7f", b"\x80", b"\xff" * 7, b"\xff" * 9]
DECIMALS = [Decimal(text) for text in ["-2560.00", "-1.01", "-0.01", "0", "0.01", "1.28", "2.56"]]
HUGE = [Decimal(sign * 2**power) for sign in (-1, 1) for power in (62, 63, 64, 80)]
AROUND_ZERO = [-(10**9), -3600, -1, 0, 1, 3600, 10**9]


def _integers(bits, signed):
    least, most = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    middle = (least + most + 1) // 2
    values = [least, least + 1, middle - 1, middle, middle + 1, most - 1, most]
    return pa.array(values, f"{'' if signed else 'u'}int{bits}")


KEYS = {
    str(values.type): values
    for values in [
        *(_integers(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False)),
        *(pa.array(FLOATS).cast(kind) for kind in ("float16", "float32", "float64")),
        pa.array([False, True]),
        *(pa.array(STRINGS, kind) for kind in (pa.string(), pa.large_string())),
        *(pa.array(BYTES, kind) for kind in (pa.binary(), pa.large_binary())),
        pa.array([b"\0\0\0", b"\0\0\1", b"\1\0\0", b"\x7f..", b"\x80..", b"\xff.."], pa.binary(3)),
        pa.array(DECIMALS + HUGE, pa.decimal128(30, 2)),
        pa.array(DECIMALS + HUGE, pa.decimal256(50, 2)),
        pa.array(AROUND_ZERO, pa.timestamp("s", "Asia/Kolkata")),
        pa.array(AROUND_ZERO, pa.timestamp("us")),
        pa.array(AROUND_ZERO, pa.duration("ms")),
        pa.array([-400, -1, 0, 1, 20_000], pa.date32()),
        pa.array([datetime.time(0), datetime.time(0, 0, 1), datetime.time(23)], pa.time32("s")),
    ]
}


def draw(rng, kind, count, nulls=0.1):
    """Skewed, so that one key fills many pages."""
    pool = KEYS[kind]
    chosen = rng.choice(len(pool), count, p=rng.dirichlet([0.4] * len(pool)))
    return pool.take(pa.array(chosen, mask=rng.random(count) < nulls))


def ranks(values):
    """A Python value for each that sorts as a BTREE must: nulls first, floats in total order."""

    def rank(value):
        if value is None:
            return ()
        if isinstance(value, float):
            negative, size = divmod(struct.unpack("<Q", struct.pack("<d", value))[0], 2**63)
            return (-size - 1 if negative else size,)
        return (value.encode() if isinstance(value, str) else value,)

    return [rank(value) for value in values.to_pylist()]


def index_in_segments(dataset, columns, groups):
    """Give each column a BTREE of small pages, with a segment for each group of fragments."""
    config = IndexConfig("btree", {"zone_size": PAGE_ROWS})
    for column in columns:
        name = f"{column}_idx"
        segments = [
            dataset.create_index_uncommitted(column, config, name=name, fragment_ids=group)
            for group in groups
        ]
        dataset.commit_existing_index_segments(name, column, segments)
    return dataset
