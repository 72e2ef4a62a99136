"""An index that a sort builds from the rows that it writes: a first one, or a replacement."""

import shutil
from dataclasses import replace
from functools import partial

import judges
import lance
import numpy as np
import others
import pytest
import tables
import tuning
from pyroaring import FrozenBitMap
from training import indexed_distances, once_at, run, train, with_oddities

import raylance
from raylance.commit.pending_index import PendingIndex
from raylance.jobs.rewrite.planner import RewriteRequest
from raylance.jobs.train.runner import retrain

QUERY = tables.vectors(1, seed=3)[0]
FLAT = {"index_type": "IVF_FLAT", "num_partitions": 4}


class DiedError(BaseException):
    pass


def die(*_):
    raise DiedError


def operations(since):
    versions = range(since.version + 1, since.latest_version + 1)
    names = (type(since.read_transaction(version).operation).__name__ for version in versions)
    return [name for name in names if name in ("Rewrite", "CreateIndex")]


def retrain_sorting(dataset, on_progress=None, keeps_any=True):
    flow = partial(retrain, keeps_any=keeps_any, sort=sort_of(dataset))
    return run(flow, dataset.uri, "v_idx", 1 << 28, on_progress=on_progress)


def sort_of(dataset):
    ids = FrozenBitMap(fragment.fragment_id for fragment in tables.latest(dataset).get_fragments())
    return RewriteRequest(target_rows_per_fragment=250, by=("v",), fragments=ids)


def first_index(dataset, **options):
    return others.recluster(dataset, **FLAT | options)


@pytest.mark.parametrize(
    ("kind", "metric", "dtype", "stable", "key"),
    [
        ("IVF_FLAT", "l2", np.float32, False, {"memory_budget": "1MiB"}),
        ("IVF_FLAT", "cosine", np.float16, True, {"bucket_by": "third"}),
        ("IVF_PQ", "dot", np.float32, False, {"by": ["id", "v"]}),
        ("IVF_PQ", "cosine", np.float32, True, {"within": "insertion"}),
        ("IVF_SQ", "l2", np.float64, False, {"bucket_by": "third", "shuffle_budget": "32KiB"}),
    ],
)
def test_it_has_the_entries_that_indexing_first_gives(tmp_path, kind, metric, dtype, stable, key):
    data = with_oddities(tables.vectors(900, dtype=dtype))
    data = data.append_column("third", [np.arange(900) % 3])
    before = tables.write(tmp_path / "a", data, enable_stable_row_ids=stable)
    before.delete("id % 10 = 7")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    options = {"index_type": kind, "metric": metric, "ivf_centroids": tables.vectors(5, 9, dtype)}
    if kind == "IVF_PQ":
        options["pq_codebook"] = np.random.default_rng(0).normal(size=(4, 256, 4))
    expected = indexed_distances(train(tmp_path / "b", **options), QUERY)

    raylance.recluster(before, **{"by": "v"} | key, target_rows_per_fragment=200, **options)

    after = tables.latest(before)
    assert operations(before) == ["Rewrite", "CreateIndex"]
    assert indexed_distances(after, QUERY) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    tables.assert_same_rows(before, after)
    tables.assert_indices_cover_everything(after)
    assert judges.leftovers(after) == []
    assert not raylance.recluster(
        after, **{"by": "v"} | {k: key[k] for k in key.keys() & {"by", "bucket_by", "within"}}
    ).rows_rewritten


def test_no_version_answers_wrongly(live_table):
    assert retrain_sorting(live_table).sort
    judges.assert_right_since(live_table)
    judges.assert_finished(live_table)
    dataset = tables.latest(live_table)
    assert not others.recluster(dataset).rows_rewritten

    dataset.drop_index("v_idx")
    first_index(dataset.uri)
    for version in range(dataset.version + 1, dataset.latest_version + 1):
        judges.assert_right(dataset, dataset.checkout_version(version))
    judges.assert_finished(dataset)


@pytest.mark.parametrize(
    ("job", "rival", "moment"),
    [
        ("first", others.upsert, "write"),
        ("first", others.add_column, "write"),
        ("first", others.replace_vector_index, "write"),
        ("first", others.clean_up_everything, "write"),
        ("first", others.replace_vector_index, "CreateIndex"),
        ("first", others.compact_deferred, "CreateIndex"),
        ("first", others.partial_upsert, "CreateIndex"),
        ("retrain", others.index_new_rows, "write"),
        ("retrain", others.update, "write"),
        ("retrain", others.replace_vector_index, "recall"),
        ("retrain", others.index_new_rows, "Rewrite"),
        ("retrain", others.upsert, "Rewrite"),
    ],
)
def test_answers_are_right_whatever_others_do(live_table, job, rival, moment):
    if job == "first":
        live_table.drop_index("v_idx")
    meddler = others.Meddler(live_table, rival)
    with others.in_commit_window(meddler, moment):
        work = first_index if job == "first" else retrain_sorting
        work(tables.latest(live_table), on_progress=meddler.at(moment))
    judges.assert_right(meddler.left)
    latest = tables.latest(live_table)
    if rival is not others.partial_upsert:  # which writes the column again
        assert judges.unindexed_rows(latest)["v_idx"] < 0.2 * latest.count_rows()
    assert not [path for path in judges.leftovers(latest) if path.startswith("_raylance")]


def test_an_interrupted_call_keeps_its_model_and_its_rows(tmp_path):
    before = tables.write(tmp_path)
    with pytest.raises(DiedError):
        first_index(before, on_progress=once_at("reserve", die))
    tables.append(before, 50)
    report = first_index(tmp_path)
    assert "train" not in report.seconds
    assert report.rows_rewritten == 1250
    judges.assert_finished(before)


@pytest.mark.parametrize("finish", [first_index, raylance.optimize])
def test_a_later_call_commits_the_index_of_one_that_died_after_its_rewrite(
    tmp_path, monkeypatch, finish
):
    before = tables.write(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(PendingIndex, "publish", die)
        with pytest.raises(DiedError):
            first_index(before)
    judges.assert_right(before)
    report = finish(tmp_path)
    assert finish is raylance.optimize or not report.rows_rewritten  # which joins small fragments
    assert operations(before)[:2] == ["Rewrite", "CreateIndex"]
    judges.assert_finished(before)


def test_a_twin_call_does_not_take_the_index_of_the_one_that_commits(tmp_path, monkeypatch):
    before = tables.write(tmp_path)

    def twin():
        for step in tmp_path.glob("_raylance/*/steps/fragment-*"):  # as if it wrote alongside
            step.unlink()
        with pytest.raises(DiedError):
            first_index(before, on_progress=once_at("commit", die))

    with monkeypatch.context() as patch:
        patch.setattr(PendingIndex, "publish", die)
        with pytest.raises(DiedError):
            first_index(before, on_progress=once_at("commit", twin))
    assert not first_index(tmp_path).rows_rewritten
    judges.assert_finished(before)


def test_a_swapped_index_gets_its_own_details_after_a_crash_and_stock_upkeep(tmp_path, monkeypatch):
    tuning.poorly_indexed(tmp_path)
    raylance.recluster(tmp_path, "v")
    with monkeypatch.context() as patch:
        patch.setattr(PendingIndex, "publish", die)
        with pytest.raises(DiedError):
            raylance.tune(tmp_path, index_types="IVF_RQ")
    dataset = lance.dataset(tmp_path)
    dataset.insert(tuning.rows(100, tuning.ROWS))
    dataset.optimize.optimize_indices()
    assert tuning.recall(tmp_path, {"nprobes": 100}) > 0.9
    raylance.optimize(tmp_path)
    assert tuning.index_of(tmp_path).index_type == "IVF_RQ"
    assert raylance.verify(tmp_path).ok
    assert judges.leftovers(dataset) == []


def test_no_other_index_gets_the_details_of_a_call_that_died(tmp_path, monkeypatch):
    dataset = tables.indexed(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(PendingIndex, "publish", die)
        with pytest.raises(DiedError):
            retrain_sorting(dataset)
    tables.index_vectors(tables.latest(dataset), num_partitions=2, max_iters=7, replace=True)
    details = tuning.index_of(tmp_path).details
    raylance.optimize(tmp_path)
    assert tuning.index_of(tmp_path).details == details


def test_an_index_that_is_no_better_leaves_the_rows_as_they_were(tmp_path, monkeypatch):
    before = tables.indexed(tmp_path)
    monkeypatch.setattr("raylance.jobs.train.runner.compare_recall", lambda *_: (0.9, 0.8))
    assert not retrain_sorting(before, keeps_any=False).kept
    assert operations(before) == []
    assert judges.leftovers(before) == []


def test_a_refusal_deletes_no_file_that_a_twin_call_has_accepted(tmp_path, monkeypatch):
    before = tables.indexed(tmp_path)
    with pytest.raises(DiedError):  # as if it were about to commit
        retrain_sorting(before, once_at("commit", die))
    written = set(tmp_path.glob("data/*"))
    monkeypatch.setattr("raylance.jobs.train.runner.compare_recall", lambda *_: (0.9, 0.8))
    assert not retrain_sorting(before, keeps_any=False).kept
    assert set(tmp_path.glob("data/*")) == written


def test_a_compaction_during_the_training_is_no_refusal(tmp_path):
    before = tables.indexed(tmp_path)
    meddler = others.Meddler(before, others.compact)
    assert retrain_sorting(before, meddler.at("train")).sort
    judges.assert_finished(before)


def test_a_purge_takes_up_no_model_that_was_trained_on_deleted_rows(tmp_path):
    dataset, trained = tables.indexed(tmp_path), []
    with pytest.raises(DiedError):
        retrain_sorting(dataset, once_at("write", die))
    dataset.delete("id = 7")
    flow = partial(retrain, keeps_any=True, sort=replace(sort_of(dataset), purge=True))
    run(flow, tmp_path, "v_idx", 1 << 28, on_progress=once_at("train", lambda: trained.append(1)))
    assert trained
    assert judges.leftovers(dataset) == []
