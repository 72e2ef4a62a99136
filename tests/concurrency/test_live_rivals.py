"""Jobs that are starved, whose files are cleaned away, or that meet another job."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import judges
import lance
import others
import pytest
import tables
from others import Meddler, in_commit_window, merge, recluster

import raylance
from raylance.commit import rewrite, transaction
from raylance.errors import ConflictError, StorageError

JOBS = pytest.mark.parametrize(("job", "kind"), [(recluster, "Rewrite"), (merge, "CreateIndex")])


def test_a_recluster_that_keeps_being_undone_says_by_what(live_table):
    meddler = Meddler(live_table, others.partial_upsert, times=-1)
    with pytest.raises(ConflictError, match="key's column was rewritten"):
        recluster(live_table, on_progress=meddler.at("addresses"))
    judges.assert_right(meddler.left)
    assert judges.leftovers(live_table) == []


def test_a_recluster_whose_indices_keep_being_replaced_says_so_and_keeps_its_rows(live_table):
    meddler = Meddler(live_table, others.replace_index, times=-1)
    with in_commit_window(meddler, "Rewrite"), pytest.raises(ConflictError, match="number_idx"):
        recluster(live_table)
    recluster(live_table, on_progress=meddler.at(None))
    assert meddler.runs_of("write") == 0
    judges.assert_finished(live_table)


def test_a_merge_that_keeps_being_undone_says_by_what_and_merges_the_rest(live_table):
    meddler = Meddler(live_table, others.replace_index, others.append, times=-1)
    report = merge(live_table, on_progress=meddler.at("commit"))
    (failed,) = [index for index in report.indices if index.error]
    assert failed.name == "number_idx"
    assert "replaced" in failed.error
    judges.assert_right(meddler.left)
    assert judges.leftovers(live_table) == []


def test_after_a_starved_recluster_the_next_call_only_commits(live_table, monkeypatch):
    live_table.drop_index("text_idx")  # which the deletes would have rebuilt
    monkeypatch.setattr(transaction, "MOST_CONFLICTS", 4)
    meddler = Meddler(live_table, lambda d: d.delete(f"id = {d.version}"), times=-1)
    with in_commit_window(meddler, "Rewrite"), pytest.raises(ConflictError, match="got in first"):
        recluster(live_table)
    written = set(tables.files(live_table.uri))
    recluster(live_table)
    new = set(tables.files(live_table.uri)) - written
    assert {path.partition("/")[0] for path in new} <= {"_deletions", "_transactions", "_versions"}
    judges.assert_right_since(meddler.left)
    assert judges.leftovers(live_table) == []


def test_after_a_stopped_merge_the_next_call_only_commits(live_table):
    live_table.drop_index("text_idx")  # which the deletes would have rebuilt
    with pytest.raises(ZeroDivisionError):
        merge(live_table, on_progress=Meddler(live_table, lambda _: 1 / 0).at("commit"))
    others.delete(live_table)
    written = set(tables.files(live_table.uri))
    merge(live_table)
    assert not [p for p in set(tables.files(live_table.uri)) - written if p.startswith("_indices")]
    judges.assert_finished(live_table)


def test_a_resumed_merge_also_indexes_the_rows_written_since(live_table):
    with pytest.raises(ZeroDivisionError):
        merge(live_table, on_progress=Meddler(live_table, lambda _: 1 / 0).at("commit"))
    others.upsert(live_table)
    merge(live_table)
    judges.assert_finished(live_table)


def clean_up_after_deleting(dataset, clean_up):
    """The cleanup then removes the deletion files of the version that the job reads."""
    dataset.delete("id % 50 = 8")
    clean_up(dataset)


@pytest.mark.parametrize("clean_up", [others.clean_up, others.clean_up_everything])
@pytest.mark.parametrize(
    ("job", "phase"),
    [
        *((recluster, phase) for phase in ("keys", "write", "reserve", "indices", "commit")),
        *((merge, phase) for phase in ("indices", "commit")),
    ],
)
def test_a_job_goes_on_after_a_cleanup(live_table, job, phase, clean_up):
    merge(live_table, names=["v_idx", "text_idx"])
    meddler = Meddler(live_table, partial(clean_up_after_deleting, clean_up=clean_up))
    assert job(live_table, on_progress=meddler.at(phase)).ok
    judges.assert_right_since(meddler.left)
    judges.assert_finished(meddler.left)


@JOBS
def test_a_commit_whose_files_were_removed_in_its_window_is_taken_back(live_table, job, kind):
    meddler = Meddler(live_table, others.append, others.clean_up_everything)
    with in_commit_window(meddler, kind):
        report = job(live_table)
    assert "cleanup removed files" in report.redone[0]
    judges.assert_finished(meddler.left)


def test_a_rewrite_that_lost_only_index_files_is_taken_back_and_its_rows_kept(live_table):
    def remove_unpublished_indices(dataset):
        for path in judges.leftovers(dataset):
            if path.startswith("_indices/"):
                Path(dataset.uri, path).unlink()

    others.delete_fragment(live_table)  # 0, which cannot get its id back
    meddler = Meddler(live_table, remove_unpublished_indices)
    with in_commit_window(meddler, "Rewrite"):
        report = recluster(live_table, on_progress=meddler.at(None))
    assert "cleanup removed files" in report.redone[0]
    assert meddler.runs_of("write") == 1
    judges.assert_finished(live_table)


def test_a_commit_that_cannot_be_taken_back_says_how_to_recover(live_table):
    merge(live_table)
    cleaner = Meddler(live_table, others.clean_up_everything)

    def delete_a_new_fragment(dataset):
        dataset.delete(f"_rowaddr = {dataset.get_fragments()[-1].fragment_id << 32}")

    with (
        in_commit_window(cleaner, "Rewrite"),
        in_commit_window(Meddler(live_table, delete_a_new_fragment), "Append", skip=1),
        pytest.raises(StorageError, match="Restore the version before"),
    ):
        recluster(live_table)


def test_another_drivers_commit_is_not_taken_back_over_later_deletes(live_table, monkeypatch):
    merge(live_table)
    prepare = rewrite._Rebase.prepare

    def let_a_twin_commit(rebase, latest):
        if operation := prepare(rebase, latest):
            rebase.rewrite.swaps[0].segment.files[0].delete()
            lance.LanceDataset.commit(latest.dataset, operation, read_version=latest.version)
            tables.latest(live_table).delete("_rowaddr % 2 = 0")
        return operation

    monkeypatch.setattr(rewrite._Rebase, "prepare", let_a_twin_commit)
    with pytest.raises(StorageError, match="Restore the version before"):
        recluster(live_table)
    assert tables.latest(live_table).count_rows() < live_table.count_rows()


@JOBS
def test_a_job_finishes_where_every_commit_removes_all_older_versions(live_table, job, kind):
    live_table.update_config(
        {"lance.auto_cleanup.interval": "1", "lance.auto_cleanup.older_than": "0s"}
    )
    expected = others.copy(live_table.uri, live_table.uri + "-expected")
    meddler = Meddler(live_table, lambda dataset: dataset.delete("id % 9 = 1"))
    with in_commit_window(meddler, kind):
        assert job(live_table).ok
    expected.delete("id % 9 = 1")
    judges.assert_right(expected, tables.latest(live_table))
    tables.assert_indices_cover_everything(tables.latest(live_table))
    assert set(judges.leftovers(live_table)) <= set(tables.files(expected.uri))


OTHER_SETTINGS = partial(recluster, target_rows_per_fragment=400)
PAIRS = {
    "same": (recluster, recluster),
    "other settings": (recluster, OTHER_SETTINGS),
    "merge in recluster": (recluster, merge),
    "recluster in merge": (merge, recluster),
    "merges": (merge, merge),
}


@pytest.mark.parametrize(("first", "second"), PAIRS.values(), ids=PAIRS)
def test_a_job_that_another_overtakes_leaves_a_right_table(live_table, first, second):
    phase = "commit" if first is merge else "addresses"
    assert first(live_table, on_progress=Meddler(live_table, second).at(phase)).ok
    judges.assert_right_since(live_table)
    judges.assert_finished(live_table)


def test_jobs_on_threads_at_once_leave_a_right_table(live_table):
    jobs = [recluster, recluster, OTHER_SETTINGS, merge, merge]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(report.ok for report in pool.map(lambda job: job(live_table.uri), jobs))
    judges.assert_right_since(live_table)
    judges.assert_finished(live_table, orphans=True)
    assert raylance.recluster(live_table, "v").rows_rewritten == 0
