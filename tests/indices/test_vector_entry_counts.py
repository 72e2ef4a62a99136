"""A vector segment's entries are counted before it is committed."""

import damage
import numpy as np
import pyarrow as pa
import pytest
import tables

import raylance
from raylance.indices.ivf import codec as vector
from raylance.kernels.arrays import GONE

STABLE = pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable ids"])


@pytest.fixture(autouse=True)
def counted_in_many_tasks(monkeypatch):
    monkeypatch.setattr("raylance.indices.ivf.absent_rows.task_size", lambda *_, **__: 50)


def with_null_vectors(uri, stable=False):
    data = tables.rows(600)
    vectors = tables.vector_array(tables.vectors(600), mask=np.arange(600) % 7 == 0)
    return tables.indexed(uri, data.set_column(1, "v", vectors), enable_stable_row_ids=stable)


@STABLE
def test_rows_without_a_vector_are_accounted_for(tmp_path, stable):
    dataset = tables.add_segment(with_null_vectors(tmp_path, stable))
    dataset.delete("id % 20 = 0")
    assert [index.error for index in raylance.merge_indices(dataset).indices] == [None]
    assert raylance.recluster(dataset, "v").ok
    tables.assert_same_neighbours(dataset, tables.latest(dataset))


@pytest.mark.parametrize("kind", ["full", "with nulls"])
def test_a_remap_that_loses_an_entry_is_not_committed(tmp_path, monkeypatch, kind):
    dataset = tables.indexed(tmp_path) if kind == "full" else with_null_vectors(tmp_path)
    read = vector._RemappedSegment.read

    def lossy(*arguments):
        entries = read(*arguments)
        ids = entries["_rowid"].to_numpy().copy()
        ids[0] = GONE
        return damage.with_column(entries, "_rowid", pa.array(ids))

    monkeypatch.setattr(vector._RemappedSegment, "read", lossy)
    with pytest.raises(raylance.InvariantError, match="entries for"):
        raylance.recluster(dataset, "v")
    assert tables.latest(dataset).fragment_ids() == dataset.fragment_ids()


@STABLE
def test_a_segment_that_lacks_rows_is_not_merged(tmp_path, stable):
    def orphan_one(entries):
        ids = entries["_rowid"].to_numpy().copy()
        ids[0] = 99 << 32
        return damage.with_column(entries, "_rowid", pa.array(ids))

    dataset = tables.indexed(tmp_path, enable_stable_row_ids=stable)
    dataset = tables.append(damage.replace_segments(dataset, "v_idx", "auxiliary.idx", orphan_one))
    (outcome,) = raylance.merge_indices(dataset).indices
    assert "would lack entries" in outcome.error
    assert dataset.latest_version == dataset.version
