"""Whatever others commit, and whenever, a job ends with their rows and with right indices."""

import judges
import lance
import others
import pytest
import tables
from others import Meddler, in_commit_window, merge, recluster

DELETING = [others.delete, others.delete_fragment, others.update, others.upsert]
HARMLESS = [others.append, others.drop_column, others.add_null_column, others.drop_index]
OF_INDICES = [
    others.create_index,
    others.replace_index,
    others.replace_vector_index,
    others.index_new_rows,
]
OF_COLUMNS = [others.partial_upsert, others.backfill, others.add_column, others.cast_column]
OF_FRAGMENTS = [others.compact, others.compact_deferred, others.restore, others.overwrite]
EVERYTHING = [*DELETING, *HARMLESS, *OF_INDICES, *OF_COLUMNS, *OF_FRAGMENTS]
MAIN_COMMIT = {recluster: "Rewrite", merge: "CreateIndex"}


def finish(job, meddler, moment):
    """Run the job, and judge every version from the meddler's last one on."""
    with in_commit_window(meddler if moment == "window" else lambda: None, MAIN_COMMIT[job]):
        report = job(meddler.dataset, on_progress=meddler.at(moment))
    assert report.ok
    judges.assert_right_since(meddler.left)
    assert judges.leftovers(meddler.dataset) == []
    return report


@pytest.mark.parametrize("action", [*DELETING, *HARMLESS])
def test_deletions_and_harmless_changes_make_a_recluster_redo_nothing(live_table, action):
    meddler = Meddler(live_table, action)
    report = finish(recluster, meddler, "window")
    assert report.redone == ()
    assert report.rows_rewritten == live_table.count_rows()


def test_changes_to_rows_at_every_step_are_carried_with_one_shuffle(live_table):
    meddler = Meddler(live_table, others.delete, others.upsert, times=-1)
    phases = []

    def on_progress(progress):
        if progress.done == 0 and progress.phase != "cleanup" and progress.phase not in phases:
            meddler()
        phases.extend([progress.phase] * (progress.done == 0))

    report = recluster(live_table, on_progress=on_progress, shuffle_budget="40KB")
    assert phases.count("write") == 1
    assert report.shuffle_rounds > 1
    judges.assert_right_since(meddler.left)


@pytest.mark.parametrize("moment", ["write", "window"])
@pytest.mark.parametrize("action", OF_INDICES)
def test_an_index_made_during_a_recluster_covers_the_rows_without_a_second_shuffle(
    live_table, action, moment
):
    meddler = Meddler(live_table, action)
    finish(recluster, meddler, moment)
    assert meddler.runs_of("write") == 1
    assert max(judges.unindexed_rows(tables.latest(live_table)).values()) == 0


@pytest.mark.parametrize("action", [*OF_COLUMNS, *OF_FRAGMENTS])
def test_new_values_and_moved_rows_survive_a_recluster(live_table, action):
    finish(recluster, Meddler(live_table, action), "window")
    tables.assert_indices_cover_everything(tables.latest(live_table))


@pytest.mark.parametrize("action", [others.partial_upsert, others.compact, others.restore])
def test_a_recluster_notices_stale_rows_before_it_carries_indices(live_table, action):
    report = finish(recluster, Meddler(live_table, action), "addresses")
    assert [reason.partition(":")[0] for reason in report.redone] == ["the rows"]


@pytest.mark.parametrize("moment", ["commit", "window"])
@pytest.mark.parametrize("action", EVERYTHING)
def test_a_merge_is_right_after_any_change(live_table, action, moment):
    report = finish(merge, Meddler(live_table, action), moment)
    assert not (report.redone and action in [*DELETING, others.append, others.add_column])


def test_a_merge_does_not_claim_rows_that_a_restore_brought_back_and_an_update_moved(live_table):
    def move_restored_rows(dataset):
        dataset.update({"number": "1000"}, "id % 50 = 7 AND id < 600")

    def delete_them_again(dataset):
        dataset.delete("id % 50 = 7 AND id >= 600")

    actions = others.restore, move_restored_rows, delete_them_again
    finish(merge, Meddler(live_table, *actions), "commit")


def test_a_merge_does_not_claim_a_fragment_that_a_restore_brought_back(live_table):
    others.delete_fragment(live_table)
    whole = live_table.checkout_version(live_table.version - 1)
    finish(merge, Meddler(live_table, lambda _: whole.restore()), "commit")


def test_a_merge_finishes_where_all_segments_but_one_have_no_rows(live_table):
    live_table.delete("id >= 600")
    assert merge(live_table).ok
    judges.assert_finished(live_table)


@pytest.mark.parametrize("moment", ["commit", "window"])
def test_coverage_survives_a_compaction_of_a_swapped_segments_other_fragments(live_table, moment):
    def compact_new_rows(dataset):
        options = {"target_rows_per_fragment": 100, "materialize_deletions": False}
        dataset.optimize.compact_files(**options, defer_index_remap=not dataset.has_stable_row_ids)

    merge(live_table)
    early = Meddler(live_table, others.index_new_rows, others.index_new_rows).at("write")
    meddler = Meddler(live_table, compact_new_rows)
    late = meddler.at(moment)
    with in_commit_window(meddler if moment == "window" else lambda: None, "Rewrite"):
        recluster(live_table, on_progress=lambda progress: (early(progress), late(progress)))
    judges.assert_right_since(meddler.left)


@pytest.mark.parametrize("job", [recluster, merge])
@pytest.mark.parametrize("stable", [False, True])
def test_a_graph_index_hides_rows_that_were_deleted_during_the_job(tmp_path, job, stable):
    dataset = others.build(tmp_path, stable, "IVF_HNSW_SQ")
    meddler = Meddler(dataset, *DELETING)
    assert finish(job, meddler, "window").redone == ()


def test_an_index_that_a_compaction_remapped_still_gives_the_order(live_table):
    merge(live_table)
    others.compact(tables.latest(live_table))
    assert recluster(live_table).rows_rewritten == live_table.count_rows()
    judges.assert_finished(live_table)


def test_a_recluster_of_rows_that_are_all_deleted_meanwhile_leaves_none(live_table):
    meddler = Meddler(live_table, lambda dataset: dataset.delete("id >= 0"))
    recluster(live_table, on_progress=meddler.at("addresses"))
    assert tables.latest(live_table).count_rows() == 0
    assert judges.leftovers(live_table) == []


@pytest.mark.parametrize("kind", ["Append", "UpdateConfig", "CreateIndex"])
def test_a_restore_in_the_window_of_a_small_commit_loses_nothing(live_table, kind):
    merge(live_table, names=["v_idx", "text_idx"])
    meddler = Meddler(live_table, others.restore)
    with in_commit_window(meddler, kind):
        recluster(live_table)
    judges.assert_right_since(meddler.left)


@pytest.mark.parametrize("job", [recluster, merge])
def test_a_dataset_at_an_old_version_does_not_undo_later_writes(live_table, job):
    meddler = Meddler(live_table, others.delete, others.upsert)
    meddler()
    job(live_table)
    judges.assert_right_since(meddler.left)


@pytest.mark.parametrize("job", [recluster, merge])
@pytest.mark.parametrize("action", [others.append, others.delete, others.update, others.upsert])
def test_a_write_that_began_before_our_commits_succeeds(live_table, tmp_path, job, action):
    alone = others.copy(live_table.uri, tmp_path / "alone")
    action(alone)
    job(live_table)
    action(live_table)  # which is still at the version before the job
    judges.assert_right(lance.dataset(alone.uri), lance.dataset(live_table.uri))
