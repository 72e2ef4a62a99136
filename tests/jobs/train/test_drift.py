"""When drift is reported, and what a retrain does about it."""

import shutil
import threading
from functools import partial

import lance
import numpy as np
import pytest
import tables
from pyroaring import BitMap
from training import once_at, run, table_of, train

import raylance
from raylance.indices.ivf.options import IndexOptions
from raylance.jobs.dispatch import Dispatcher
from raylance.jobs.train.drift import measure_drift, remember_drift, signs_in_index
from raylance.jobs.train.runner import create_index, retrain
from raylance.table.resolve import locate
from raylance.table.vectors import VectorColumn

PQ = {"index_type": "IVF_PQ", "num_partitions": 12, "num_sub_vectors": 8, "num_bits": 4}
FLAT = {"index_type": "IVF_FLAT", "num_partitions": 12}


def draw(count, seed, world=0, shape="plain"):
    """Each world has its own clusters."""
    fixed, rng = np.random.default_rng(world), np.random.default_rng([seed, world])
    centres, spreads = 2 * fixed.normal(size=(20, 16)), fixed.lognormal(0, 0.8, (20, 1))
    weights = np.arange(1, 21) ** (-1.7 if shape == "skewed" else 0.0)
    cluster = rng.choice(20, count, p=weights / weights.sum())
    noise = rng.standard_t(2.5 if shape == "heavy tails" else 1000, (count, 16))
    points = centres[cluster] + noise * (spreads[cluster] if shape == "skewed" else 1)
    if shape == "copies":
        points[rng.random(count) < 0.6] = centres[0]
    return np.packbits(np.repeat(points, 2, 1) > 0, 1) if shape == "bits" else points.astype("f4")


def indexed(uri, vectors, **options):
    """Lance's training takes no seed, and its upkeep rebalances what came out uneven."""
    tables.write(uri, table_of(vectors))
    return train(uri, **options)


def ingest(uri, vectors):
    dataset = lance.dataset(uri)
    dataset.insert(table_of(vectors, dataset.version * 100_000))
    return BitMap([dataset.get_fragments()[-1].fragment_id])


def look(uri, new=()):
    """As `optimize` does."""
    drift = measure_drift(locate(uri, None).latest(), "v_idx", BitMap(new))
    run(remember_drift, uri, drift)
    return drift


def signs(uri):
    return signs_in_index(locate(uri, None).latest(), "v_idx")


@pytest.mark.parametrize(
    ("seed", "shape", "options"),
    [
        (seed, shape, options)
        for seed, shape in enumerate(["plain", "skewed", "heavy tails", "copies"])
        for options in [
            PQ | {"num_bits": 8, "num_sub_vectors": 2, "max_iters": 4},
            PQ | {"metric": "dot"},
            FLAT | {"index_type": "IVF_SQ", "metric": "cosine"},
        ]
    ]
    + [(4, "bits", FLAT | {"metric": "hamming"})],
)
def test_steady_data_shows_no_drift_and_costs_one_commit(tmp_path, seed, shape, options):
    uri = tmp_path
    version = indexed(uri, draw(3100, 0, seed, shape), **options).version
    assert not look(uri).degraded
    for step, rows in enumerate([40, 400, 2500], 1):
        assert look(uri, ingest(uri, draw(rows, step, seed, shape))).reasons == ()
    assert lance.dataset(uri).version == version + 3 + 1
    lance.dataset(uri).optimize.optimize_indices(num_indices_to_merge=0)
    assert not look(uri).degraded
    assert signs(uri) == []


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_noise_in_many_dimensions_shows_no_drift(tmp_path, metric):
    """There, the rows that a centroid was trained on are clearly nearer to it than any others."""
    noise = np.random.default_rng(0).standard_normal((3, 1100, 512), np.float32)
    indexed(tmp_path, noise[0], index_type="IVF_FLAT", num_partitions=4, metric=metric, max_iters=9)
    assert [look(tmp_path, ingest(tmp_path, rows)).reasons for rows in noise[1:]] == [(), ()]


def test_sorted_skewed_data_shows_no_drift(tmp_path):
    tables.write(tmp_path, table_of(draw(6000, 0, shape="skewed")))
    train(tmp_path, budget=100_000, **FLAT)
    raylance.recluster(tmp_path, by="v", engine="local", target_rows_per_fragment=300)
    assert not look(tmp_path).degraded


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot", "hamming"])
def test_a_small_shifted_batch_is_seen_and_not_forgotten(tmp_path, metric):
    shape = "bits" if metric == "hamming" else "plain"
    indexed(tmp_path, draw(8000, 0, shape=shape), **FLAT, metric=metric)
    drift = look(tmp_path, ingest(tmp_path, draw(200, 1, world=1, shape=shape)))
    assert "as far from their centroids" in drift.reasons[0]
    raylance.recluster(tmp_path, by="v", engine="local")
    assert look(tmp_path, ingest(tmp_path, draw(200, 2, shape=shape))).reasons == drift.reasons
    assert signs(tmp_path) == list(drift.reasons)


def test_slow_drift_is_found(tmp_path):
    indexed(tmp_path, draw(3100, 0), **FLAT)
    found = [
        look(tmp_path, ingest(tmp_path, draw(500, step) + np.float32(0.06 * step))).degraded
        for step in range(1, 13)
    ]
    assert (found[0], found[-1]) == (False, True)


@pytest.mark.parametrize(
    ("rows", "is_watched", "is_sorted"),
    [(400, False, False), (400, True, True), (4000, False, True)],
)
def test_drift_is_found_in_rows_that_others_indexed(tmp_path, rows, is_watched, is_sorted):
    indexed(tmp_path, draw(4000, 0), **PQ)
    if is_watched:
        look(tmp_path, ingest(tmp_path, draw(100, 1)))
    ingest(tmp_path, 1.5 * draw(rows, 2, world=1))
    lance.dataset(tmp_path).optimize.optimize_indices()
    if is_sorted:
        raylance.recluster(tmp_path, by="v", engine="local")
    assert look(tmp_path).degraded


def test_a_lump_makes_partitions_uneven(tmp_path):
    indexed(tmp_path, draw(3100, 0), **FLAT)
    ingest(tmp_path, draw(4000, 1) / 100 + 9)
    raylance.merge_indices(tmp_path, engine="local")
    assert "uneven" in signs(tmp_path)[0]
    assert look(tmp_path).degraded


def test_other_indices_and_unreadable_hints_do_no_harm(tmp_path):
    dataset = indexed(tmp_path, draw(3100, 0), **FLAT)
    dataset.create_scalar_index("id", "BTREE")
    dataset.update_config({"raylance.index.v_idx": "[1]", "raylance.index.dropped": "{}"})
    snapshot = locate(tmp_path, None).latest()
    assert signs_in_index(snapshot, "id_idx") == []
    assert not measure_drift(snapshot, "id_idx", snapshot.fragment_ids).degraded
    assert not look(tmp_path, ingest(tmp_path, draw(100, 1))).degraded
    assert list(lance.dataset(tmp_path).config()) == ["raylance.index.v_idx"]


def described(uri):
    (index,) = lance.dataset(uri).describe_indices()
    (segment,) = index.segments
    return index.name, index.index_type, index.details, segment.index_version


@pytest.mark.parametrize(
    ("options", "table_options"),
    [
        (PQ | {"sample_rate": 200, "max_iters": 30}, {"data_storage_version": "2.0"}),
        (PQ | {"metric": "dot"}, {"enable_stable_row_ids": True}),
        (FLAT | {"index_type": "IVF_RQ", "num_bits": 2, "metric": "cosine"}, {}),
        (FLAT | {"index_type": "IVF_HNSW_SQ", "m": 9, "ef_construction": 30}, {}),
    ],
)
def test_a_retrain_matches_a_fresh_index_and_is_not_repeated(tmp_path, options, table_options):
    uri, fresh = tmp_path / "table", tmp_path / "fresh"
    dataset = tables.write(uri, table_of(draw(3100, 0)), **table_options)
    before = dataset.create_index("v", **options) and described(uri)
    dataset.delete("id % 20 = 0")
    assert look(uri, ingest(uri, 2 * draw(3100, 1, world=1) + 2)).degraded
    shutil.copytree(uri, fresh)
    first = lance.dataset(uri).version

    outcome = run(retrain, uri, "v_idx", 1 << 28)

    assert outcome.kept
    assert outcome.recall_after > outcome.recall_before
    assert described(uri) == before
    dataset = lance.dataset(uri)
    for version in range(first + 1, dataset.version + 1):
        tables.assert_indices_cover_everything(dataset.checkout_version(version))
    stock = lance.dataset(fresh).create_index("v", replace=True, **options)
    queries, search = 2 * draw(40, 5, world=1) + 2, {"metric": options.get("metric", "l2")}
    assert tables.recall(dataset, queries, **search) > tables.recall(stock, queries, **search) - 0.1
    assert (look(uri).reasons, signs(uri)) == ((), [])
    assert raylance.verify(uri).ok
    assert not list(uri.glob("_raylance/*"))


@pytest.mark.parametrize("other_column", ["a", "query_index"])
def test_an_outgrown_index_gets_more_partitions(tmp_path, monkeypatch, other_column):
    monkeypatch.setattr(
        "raylance.jobs.train.recall._QUERIES", 100
    )  # beside that name, one at a time
    indexed(tmp_path, draw(1200, 0), index_type="IVF_FLAT", num_partitions=4)
    drift = look(tmp_path, ingest(tmp_path, draw(4800, 1)))
    lance.dataset(tmp_path).add_columns({other_column: "1"})
    assert list(drift.reasons) == signs(tmp_path)
    assert "outgrown" in drift.reasons[0]
    outcome = run(retrain, tmp_path, "v_idx", 1 << 28)
    assert outcome.kept
    assert 0.9 < outcome.recall_before <= outcome.recall_after <= 1
    assert len(lance.dataset(tmp_path).centroids(index_name="v_idx")) == 20


def test_a_worse_index_is_dropped_and_not_tried_again_until_the_table_changes(tmp_path):
    """The old model was trained with care, but its options say to take one look at few rows."""
    vectors = draw(4000, 0)
    careful = indexed(tmp_path / "careful", vectors, **FLAT | {"num_partitions": 9})
    uri, centroids = tmp_path / "table", careful.centroids(index_name="v_idx")
    indexed(
        uri, vectors, index_type="IVF_FLAT", ivf_centroids=centroids, sample_rate=8, max_iters=1
    )
    lance.dataset(uri).delete("id % 5 = 0")
    folders = set(uri.glob("_indices/*"))

    outcome = run(retrain, uri, "v_idx", 1 << 28)

    assert not outcome.kept
    assert outcome.recall_after < outcome.recall_before
    assert set(uri.glob("_indices/*")) == folders
    raylance.recluster(uri, by="v", engine="local")
    assert not look(uri, ingest(uri, draw(100, 1) + 100)).degraded
    assert look(uri, ingest(uri, draw(400, 2))).degraded


@pytest.mark.parametrize(
    "rival",
    [
        lambda d: d.delete("id % 3 = 0"),
        lambda d: d.insert(table_of(draw(300, 7), 900_000)) or d.optimize.optimize_indices(),
        lambda d: d.optimize.compact_files(),
    ],
    ids=["delete", "append and index", "compaction"],
)
def test_a_retrain_is_right_beside_other_writers(tmp_path, rival):
    indexed(tmp_path, draw(3100, 0), **FLAT)
    ingest(tmp_path, draw(3100, 1) + 9)
    raylance.merge_indices(tmp_path, engine="local")
    meddle = once_at("recall", lambda: rival(lance.dataset(tmp_path)))
    assert run(retrain, tmp_path, "v_idx", 1 << 28, on_progress=meddle).kept
    tables.assert_indices_cover_everything(lance.dataset(tmp_path))
    assert tables.recall(lance.dataset(tmp_path)) == 1
    assert raylance.verify(tmp_path).ok


@pytest.mark.parametrize("may_sort", [True, False])
def test_upkeep_retrains_the_keys_index_in_its_sort_or_else_alone(tmp_path, may_sort):
    tables.write(tmp_path, table_of(draw(3100, 0)), enable_stable_row_ids=True)
    raylance.recluster(tmp_path, "v", **FLAT)
    ingest(tmp_path, draw(3100, 1) + 9)
    before = lance.dataset(tmp_path)

    report = raylance.optimize(
        tmp_path, retrain=True, max_manifest_bytes=1 << 20 if may_sort else 1
    )

    done = [action.kind for action in report.actions if action.done]
    assert (done[0], done.count("sort")) == ("retrain", may_sort)
    assert (report.ok, "encode" in report.seconds) == (may_sort, not may_sort)
    assert signs(tmp_path) == []
    tables.assert_same_rows(before, after := tables.latest(before))
    assert tables.recall(after) == 1


def test_a_retrain_leaves_no_segment_of_the_old_model(tmp_path):
    """Lance refuses to merge segments of two models, and older clients crash on them."""
    indexed(tmp_path, draw(3100, 0), **FLAT)
    ingest(tmp_path, draw(3100, 1) + 9)

    def add_segment():
        ingest(tmp_path, draw(300, 7))
        lance.dataset(tmp_path).optimize.optimize_indices(num_indices_to_merge=0)

    assert run(retrain, tmp_path, "v_idx", 1 << 28, on_progress=once_at("recall", add_segment)).kept

    tables.assert_indices_cover_everything(lance.dataset(tmp_path))
    ingest(tmp_path, draw(300, 8))
    lance.dataset(tmp_path).optimize.optimize_indices(num_indices_to_merge=9)
    assert tables.recall(lance.dataset(tmp_path)) == 1


def test_an_index_that_is_dropped_during_its_retrain_stays_dropped(tmp_path):
    dataset = indexed(tmp_path, draw(600, 0), index_type="IVF_FLAT", num_partitions=1)
    meddle = once_at("recall", lambda: dataset.drop_index("v_idx"))
    with pytest.raises(raylance.ConflictError, match="dropped"):
        run(retrain, tmp_path, "v_idx", 1 << 28, on_progress=meddle)
    assert not lance.dataset(tmp_path).describe_indices()


def test_training_and_retraining_on_ray_and_s3(ray_cluster, s3):
    options = {"storage_options": s3.storage_options}
    dataset = tables.write(s3.uri, table_of(draw(1200, 0)), 2, **options)
    table, on_ray = locate(s3.uri, s3.storage_options), Dispatcher("ray")
    wanted = IndexOptions.parse(PQ | {"num_partitions": 4})
    on_ray.run(
        partial(create_index, table=table, field_id=1, options=wanted, memory_budget=60_000), 0
    )
    dataset.insert(table_of(draw(1200, 1) + 9, 2000))
    assert measure_drift(table.latest(), "v_idx", BitMap([2])).degraded

    outcome = on_ray.run(partial(retrain, table=table, name="v_idx", memory_budget=1 << 28), 0)

    assert outcome.kept
    assert raylance.verify(s3.uri, engine="local", **options).ok
    assert not [path for path in tables.files(s3.uri, **options) if path.startswith("_raylance")]


def test_few_new_rows_are_screened_alone_and_still_show_their_drift(tmp_path, monkeypatch):
    indexed(tmp_path, draw(10_000, 0), **FLAT)
    look(tmp_path, ingest(tmp_path, draw(60, 1)))
    sampled, sample = [], VectorColumn.sample

    def noting_fragments(column, fragments, *args):
        sampled.append(len(fragments))
        return sample(column, fragments, *args)

    monkeypatch.setattr(VectorColumn, "sample", noting_fragments)
    for seed in range(2, 12):
        new = ingest(tmp_path, draw(60, seed))
        assert not measure_drift(locate(tmp_path, None).latest(), "v_idx", new, True).degraded
    assert sum(count > 1 for count in sampled) <= 4
    new = ingest(tmp_path, draw(80, 12, world=1))
    assert measure_drift(locate(tmp_path, None).latest(), "v_idx", new, True).degraded


def test_a_large_call_samples_in_a_task_and_reports_the_drift(tmp_path, large_work, monkeypatch):
    def sample(*args):
        threads.add(threading.current_thread())
        return real(*args)

    indexed(tmp_path, draw(4000, 0), **FLAT)
    ingest(tmp_path, draw(200, 1, world=1))
    threads, real = set(), VectorColumn.sample
    monkeypatch.setattr(VectorColumn, "sample", sample)
    report = raylance.optimize(tmp_path, engine="local")
    assert any("has drifted" in note for note in report.notes)
    assert "as far from their centroids" in signs(tmp_path)[0]
    assert threads
    assert threading.current_thread() not in threads
