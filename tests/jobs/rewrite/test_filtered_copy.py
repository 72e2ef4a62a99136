"""A compaction of wide rows copies their stored bytes, and stock Lance reads the same rows."""

from pathlib import Path
from unittest import mock

import lance
import numpy as np
import pyarrow as pa
import pytest
import tables
from markers import files_holding

import raylance
from raylance.format.file_writer import FileWriter

ROWS = 1500


def wide_rows():
    rng = np.random.default_rng(0)
    points, nulls = rng.random((ROWS, 96), np.float32), rng.random(ROWS) < 0.1
    points[0, 0] = np.nan
    holes = pa.array(points.ravel(), mask=rng.random(points.size) < 0.01)
    texts = [" ".join(rng.choice(tables.WORDS, n)) for n in rng.integers(0, 400, ROWS)]
    columns = {
        "plain": tables.vector_array(points),
        "late nulls": tables.vector_array(points, nulls & (np.arange(ROWS) > 900)),
        "holes": pa.FixedSizeListArray.from_arrays(holes, 96),
        "prose": pa.array(texts, mask=nulls),
        "zstd": pa.array(texts, pa.large_string()),
        "bytes": pa.array([rng.bytes(n) for n in rng.integers(0, 900, ROWS)], mask=nulls),
        "box": pa.StructArray.from_arrays([np.arange(ROWS), tables.vector_array(points)], "ab"),
    }
    data = tables.rows(ROWS)
    for name, column in columns.items():
        hints = {"lance-encoding:compression": "zstd"} if name == "zstd" else None
        data = data.append_column(pa.field(name, column.type, name != "plain", hints), column)
    return data


def compact(uri, **options):
    """Return the number of columns that were copied into each new fragment."""
    spy = mock.patch.object(
        FileWriter, "filter_column", autospec=True, side_effect=FileWriter.filter_column
    )
    with spy as copied:
        assert raylance.optimize(uri, engine="local", **options).ok
    return copied.call_count / len(lance.dataset(uri).get_fragments())


def assert_same(before, after):
    some = np.random.default_rng(1).integers(before.count_rows(), size=50)
    for read in (lambda d: d.to_table(), lambda d: d.take(some), lambda d: d.to_table(offset=333)):
        for old, new in zip(read(before).columns, read(after).columns, strict=True):
            assert old == new or repr(old.to_pylist()) == repr(new.to_pylist())


@pytest.mark.parametrize(("version", "stable"), [("2.1", True), ("2.2", False)])
def test_every_kind_of_wide_column_reads_the_same(tmp_path, version, stable):
    options = {"data_storage_version": version, "enable_stable_row_ids": stable}
    before = tables.indexed(tmp_path, wide_rows(), **options)
    before.delete("id % 7 = 3 OR (id >= 370 AND id < 740)")
    assert compact(tmp_path, target_rows_per_fragment=400) == 6
    after = lance.dataset(tmp_path)
    assert [len(fragment.data_files()) for fragment in after.get_fragments()] == [1, 1, 1]
    assert len(list(Path(tmp_path, "data").iterdir())) == 4 + 3
    assert_same(before, after)
    tables.assert_same_neighbours(before, after)
    after.optimize.compact_files(compaction_mode="force_binary_copy")
    assert_same(before, after)


def test_files_of_separate_writes_are_joined_though_their_metadata_is_in_any_order(tmp_path):
    data = wide_rows().select(["id", "plain"])
    data = data.replace_schema_metadata({word: word for word in tables.WORDS})
    for start in range(0, ROWS, 500):
        before = lance.write_dataset(data[start : start + 500], tmp_path, mode="append")
    before.delete("id % 7 = 0")
    assert compact(tmp_path) == 1
    assert_same(before, lance.dataset(tmp_path))


def test_a_table_of_one_wide_column_is_decoded(tmp_path):
    (before := tables.write(tmp_path, wide_rows().select(["prose"]))).delete("length(prose) < 400")
    assert compact(tmp_path) == 0
    assert_same(before, lance.dataset(tmp_path))


def test_a_fixed_size_list_of_structs_is_decoded(tmp_path):
    items = pa.StructArray.from_arrays([np.arange(2 * ROWS)], ["a"])
    data = wide_rows().select(["id", "plain"])
    data = data.append_column("pairs", pa.FixedSizeListArray.from_arrays(items, 2))
    (before := tables.write(tmp_path, data)).delete("id % 7 = 0")
    assert compact(tmp_path) == 0
    assert_same(before, lance.dataset(tmp_path))


def test_files_of_an_older_format_than_the_tables_are_decoded(tmp_path):
    data = wide_rows().select(["id", "plain"])
    lance.write_dataset(data[:1], tmp_path, data_storage_version="2.2")
    before = lance.write_dataset(data, tmp_path, mode="append", data_storage_version="2.1")
    before.delete("id % 7 = 0")
    assert compact(tmp_path) == 0
    assert_same(before, lance.dataset(tmp_path))


def test_a_row_with_nan_and_a_time_that_python_cannot_hold_is_copied(tmp_path):
    times = pa.array(np.full(ROWS, 1 << 62), pa.timestamp("us"))
    data = wide_rows().select(["id", "plain"]).append_column("never", times)
    (before := tables.write(tmp_path, data)).delete("id % 7 = 3")
    assert compact(tmp_path) == 1
    assert_same(before, lance.dataset(tmp_path))


def test_a_wrong_copy_is_not_committed(tmp_path):
    (before := tables.write(tmp_path, wide_rows().select(["id", "plain"]))).delete("id % 7 = 0")
    copy = FileWriter.filter_column

    def off_by_one(writer, number, like, pages):
        copy(writer, number, like, ((page, np.roll(kept, -1)) for page, kept in pages))

    shifted = mock.patch.object(FileWriter, "filter_column", off_by_one)
    with shifted, pytest.raises(raylance.InvariantError, match="differs from its source"):
        compact(tmp_path)
    assert lance.dataset(tmp_path).version == before.version


def test_a_purge_removes_the_pieces_of_deleted_texts_that_a_copy_kept(tmp_path):
    data = wide_rows().select(["id", "prose"])
    texts = ["zqxjwvkz" * 99 if n % 7 == 0 else t for n, t in enumerate(data["prose"].to_pylist())]
    tables.write(tmp_path, data.set_column(1, "prose", [texts]), 2).delete("id % 7 = 0")
    assert compact(tmp_path, retention=0) == 1
    pieces = [(b"zqxjwvkz" * 2)[start : start + 5] for start in range(8)]
    assert files_holding(tmp_path, *pieces)
    assert raylance.optimize(tmp_path, purge=True, retention=0).ok
    assert files_holding(tmp_path, *pieces) == []
