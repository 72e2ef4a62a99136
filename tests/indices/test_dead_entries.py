"""Entries of rows that are gone neither skew BM25 scores nor pile up."""

import json
from unittest import mock

import judges
import lance
import numpy as np
import pyarrow as pa
import pytest
import tables
from lance.query import DocumentGranularity

import raylance
from raylance.indices.lance_builder import SegmentBuilder

QUERIES = ["apple pear", "apple", "plum w3"]
STABLE = pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable ids"])


def documents(ids, seed=0):
    """Six in ten have `apple`, and eleven have `plum`."""
    rng = np.random.default_rng(seed)
    texts = [
        " ".join(
            [
                "apple" if id_ % 10 < 6 else "pear",
                *["plum"] * int(id_ % 250 == 0 and id_ < 2600),
                *(f"w{word}" for word in rng.integers(20, size=rng.integers(2, 8))),
            ]
        )
        for id_ in ids
    ]
    return pa.table({"id": ids, "price": rng.random(len(ids)), "text": texts})


def write(uri, stable=False, rows=5000):
    dataset = tables.write(uri, documents(np.arange(rows)), enable_stable_row_ids=stable)
    dataset.create_scalar_index("text", "INVERTED")
    return dataset


JOBS = {
    "optimize": raylance.optimize,
    "merge_indices": raylance.merge_indices,
    "recluster": lambda uri: raylance.recluster(uri, "price"),
    "recluster a part": lambda uri: raylance.recluster(uri, "price", where="id < 2000"),
}
DELETES = {
    "most with one word": "id % 10 < 5 OR id % 10 = 9 OR id % 20 < 7",
    "a few with a rare word": "id % 250 = 0 AND id < 1100 AND id > 0",
    "one with a rare word": "id = 250",
    "a whole fragment": "id < 1250",
}


@STABLE
@pytest.mark.parametrize("deleted", DELETES)
@pytest.mark.parametrize("job", JOBS)
def test_scores_are_those_of_a_fresh_index_after_any_job(tmp_path, job, deleted, stable):
    write(tmp_path, stable).delete(DELETES[deleted])
    assert JOBS[job](tmp_path).ok
    after = lance.dataset(tmp_path)
    judges.assert_scores_as_fresh(after, QUERIES)
    assert raylance.verify(tmp_path).ok
    assert JOBS[job](tmp_path).version_after == after.version


@STABLE
@pytest.mark.parametrize("key", [[], ["price"]])
def test_scores_and_storage_hold_through_rounds_of_upserts(tmp_path, key, stable):
    write(tmp_path, stable, 2000)
    raylance.recluster(tmp_path, key)
    for round_ in range(6):
        ids = np.random.default_rng(round_).choice(2000, 15 * 2**round_, replace=False)
        upsert = lance.dataset(tmp_path).merge_insert("id").when_matched_update_all()
        upsert.execute(documents(ids, round_ + 1))
        assert raylance.optimize(tmp_path, retention=0).ok
        judges.assert_scores_as_fresh(lance.dataset(tmp_path), QUERIES[:2])
    judges.assert_storage_as_fresh(lance.dataset(tmp_path))


SHAPES = {
    "json": (lambda text: json.dumps({"a": text}), pa.json_(), "text", [{}]),
    "below a list": (lambda text: [{"a": text}], None, "text.a", [{}]),
    "whole values": (
        lambda text: text.partition(" w")[0],
        None,
        "text",
        [{"base_tokenizer": "raw"}],
    ),
    "rows and elements": (
        str.split,
        None,
        "text",
        [{}, {"document_granularity": DocumentGranularity.LIST_ELEMENT}],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_few_deleted_documents_go_whatever_their_shape(tmp_path, shape):
    make, kind, column, indices = SHAPES[shape]
    rows = documents(np.arange(2000))
    values = pa.array(map(make, rows["text"].to_pylist()), kind)
    dataset = lance.write_dataset(rows.set_column(2, "text", values), tmp_path)
    for number, options in enumerate(indices):
        dataset.create_scalar_index(column, "INVERTED", f"index{number}", **options)
    dataset.delete(DELETES["a few with a rare word"])
    report = raylance.optimize(tmp_path)
    assert report.ok
    assert [action.kind for action in report.actions] == ["remove dead entries"] * len(indices)
    assert not raylance.optimize(tmp_path).actions


def test_a_few_dead_documents_keep_the_fast_remap(tmp_path):
    write(tmp_path).delete("id IN (11, 2017, 4023)")
    with mock.patch.object(SegmentBuilder, "whole", side_effect=AssertionError("built anew")):
        report = raylance.recluster(tmp_path, "price")
        assert not raylance.optimize(tmp_path).actions
    assert [index.action for index in report.indices] == ["remap"]
    judges.assert_scores_as_fresh(lance.dataset(tmp_path), QUERIES)


@STABLE
@pytest.mark.parametrize("sample", [False, True])
def test_verify_finds_tombstones_that_0_2_0_left_and_optimize_repairs_them(
    tmp_path, sample, stable
):
    write(tmp_path, stable).delete(DELETES["most with one word"])
    assert raylance.verify(tmp_path, sample=sample).ok
    with mock.patch("raylance.indices.dead_entries._find_dead", return_value=None):
        raylance.recluster(tmp_path, "price")
    (problem,) = raylance.verify(tmp_path, sample=sample).problems
    assert (problem.index, problem.kind) == ("text_idx", "dead entries")
    planned = raylance.optimize(tmp_path, dry_run=True)
    assert [action.kind for action in planned.actions] == ["remove dead entries"]
    assert raylance.optimize(tmp_path, retention=0).ok
    assert raylance.verify(tmp_path).ok
    judges.assert_scores_as_fresh(lance.dataset(tmp_path), QUERIES)
    judges.assert_storage_as_fresh(lance.dataset(tmp_path), most=1.5)


@STABLE
@pytest.mark.parametrize("kind", ["IVF_HNSW_SQ", "IVF_FLAT"])
@pytest.mark.parametrize("job", ["optimize", "recluster"])
def test_vector_indices_shed_their_dead_entries(tmp_path, job, kind, stable):
    dataset = tables.write(tmp_path, tables.rows(3000), enable_stable_row_ids=stable)
    tables.index_vectors(dataset, kind=kind, num_partitions=4).delete("id % 5 > 0")
    raylance.recluster(tmp_path, "v") if job == "recluster" else raylance.optimize(tmp_path)
    raylance.optimize(tmp_path, retention=0, max_bytes=1)
    after = lance.dataset(tmp_path)
    judges.assert_storage_as_fresh(after, most=1.25)
    judges.assert_vectors_found(after, after.to_table(), is_graph="HNSW" in kind)
