"""Every value comes through a recluster unchanged, whatever its type and however it is stored."""

import datetime
import decimal

import lance
import lance._arrow.bf16  # registers the type; its public module needs pandas
import numpy as np
import pyarrow as pa
import pytest
import tables
from lance.lance import bfloat16_array

import raylance

ROWS = 900


def column(type_, value):
    return pa.array([None if i % 7 == 3 else value(i) for i in range(ROWS)], type_)


def pairs(type_):
    return pa.FixedSizeListArray.from_arrays(pa.array(np.arange(2 * ROWS) % 100).cast(type_), 2)


def by_fragment(make):
    return pa.chunked_array([make(part) for part in range(3)])


COLUMNS = {
    "bool": lambda: column(pa.bool_(), lambda i: i % 2 == 0),
    "decimal": lambda: column(pa.decimal128(20, 3), lambda i: decimal.Decimal(i) / 8),
    "zoned": lambda: column(pa.timestamp("us", "+09:00"), int),
    "date": lambda: column(pa.date32(), lambda i: datetime.date.fromordinal(730_000 + i)),
    "large_binary": lambda: column(pa.large_binary(), lambda i: b"\0x" * (i % 9)),
    "fixed_binary": lambda: column(pa.binary(2), lambda i: i.to_bytes(2)),
    "nested_list": lambda: column(
        pa.list_(pa.list_(pa.string())), lambda i: [[str(i)], []][: i % 3]
    ),
    "struct": lambda: column(
        pa.struct({"a": pa.int8(), "b": pa.list_(pa.struct({"c": pa.float32()}))}),
        lambda i: {"a": i % 100, "b": [{"c": i}] * (i % 3)},
    ),
    "map": lambda: column(pa.map_(pa.string(), pa.int32()), lambda i: [(str(i), i)][: i % 2]),
    "json": lambda: column(pa.json_(), lambda i: f'{{"n":{i}}}'),
    "null": lambda: pa.nulls(ROWS),
    "halves": lambda: pairs(pa.float16()),
    "tensor": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.arange(ROWS * 4.0).reshape(-1, 2, 2)
    ),
    "bfloat16": lambda: bfloat16_array([float(i % 200) for i in range(ROWS)]),
    "multivector": lambda: pa.ListArray.from_arrays(
        np.arange(ROWS + 1, dtype=np.int32), pairs(pa.float32())
    ),
    "dictionary": lambda: by_fragment(
        lambda part: pa.array(
            [f"{part}-{i % 20}" if i % 7 else None for i in range(ROWS // 3)]
        ).dictionary_encode()
    ),
}


def write(path, columns, **options):
    vectors = np.random.default_rng(0).normal(size=ROWS * 8).astype(np.float32)
    rows = pa.table(
        {"id": np.arange(ROWS), "v": pa.FixedSizeListArray.from_arrays(vectors, 8), **columns}
    )
    dataset = lance.write_dataset(rows, path, max_rows_per_file=ROWS // 3, **options)
    dataset.create_index("v", "IVF_FLAT", num_partitions=6)
    dataset.delete("id % 11 = 0")
    return dataset


def assert_unchanged_by_recluster(before, **options):
    report = raylance.recluster(
        before.uri, "v", engine="local", target_rows_per_fragment=400, **options
    )
    after = lance.dataset(before.uri)
    assert report.rows_rewritten == before.count_rows()
    assert after.schema.equals(before.schema, check_metadata=True)
    assert after.data_storage_version == before.data_storage_version
    assert (
        sorted(after.to_table().to_pylist(), key=lambda row: row["id"])
        == before.to_table().to_pylist()
    )
    after.validate()
    return after


@pytest.mark.parametrize("shuffle_budget", [None, "60kb"])
def test_a_column_of_any_type_is_unchanged(tmp_path, shuffle_budget):
    before = write(tmp_path, {name: make() for name, make in COLUMNS.items()})
    assert_unchanged_by_recluster(before, shuffle_budget=shuffle_budget)


def test_columns_that_were_added_dropped_and_renamed_land_in_the_right_place(tmp_path):
    before = write(tmp_path, {name: COLUMNS[name]() for name in ("bool", "struct", "decimal")})
    before.drop_columns(["bool", "struct.a"])
    before.add_columns({"twice": "id * 2"})
    before.add_columns(pa.field("empty", pa.string(), metadata={"unit": "none"}))
    before.alter_columns({"path": "decimal", "name": "My Price"})
    lance.write_dataset(
        before.head(1).select(["id", "v"]).set_column(0, "id", [[ROWS]]), tmp_path, mode="append"
    )
    assert_unchanged_by_recluster(lance.dataset(tmp_path))


def test_a_blob_column_is_refused_by_name(tmp_path):
    before = write(tmp_path, {"image": lance.blob_array([b"x"] * ROWS)})
    with pytest.raises(raylance.UnsupportedTableError, match="image is a blob column"):
        raylance.recluster(tmp_path, "v")
    assert lance.dataset(tmp_path).version == before.version


def test_the_legacy_file_format_is_refused_by_name(tmp_path):
    before = write(tmp_path, {}, data_storage_version="legacy")
    with pytest.raises(raylance.UnsupportedTableError, match="legacy file format"):
        raylance.recluster(tmp_path, "v")
    assert lance.dataset(tmp_path).version == before.version


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("kind", ["IVF_FLAT", "IVF_HNSW_FLAT"])
def test_non_nullable_columns_are_no_obstacle(tmp_path, stable, kind):
    rows = tables.rows(ROWS).select(["id", "v"])
    rows = rows.cast(pa.schema([field.with_nullable(False) for field in rows.schema]))
    before = tables.write(tmp_path, rows, enable_stable_row_ids=stable)
    tables.index_vectors(before, kind=kind)
    before.create_scalar_index("id", "ZONEMAP")
    before.delete("id % 11 = 0")
    assert_unchanged_by_recluster(before)
