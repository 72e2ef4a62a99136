"""Row lineage, old versions, tags, branches and clones are as they were after a job."""

import judges
import lance
import others
import pytest
import tables
from others import Meddler, in_commit_window, merge, recluster

from raylance.errors import UnsupportedTableError

LINEAGE = ["id", "_rowid", "_row_created_at_version", "_row_last_updated_at_version"]


def lineage(dataset):
    return dataset.to_table(LINEAGE).sort_by("id")


@pytest.mark.parametrize("shuffle_budget", ["1GB", "40KB"])
def test_row_ids_and_their_versions_survive(tmp_path, shuffle_budget):
    dataset = others.build(tmp_path, stable=True)
    others.update(dataset)
    meddler = Meddler(dataset, others.upsert, others.update, others.delete)
    with in_commit_window(meddler, "Rewrite"):
        recluster(dataset, shuffle_budget=shuffle_budget)
    merge(dataset)
    after, expected = tables.latest(dataset), lineage(meddler.left)
    assert lineage(after).equals(expected)
    assert after._take_rows(expected["_rowid"].to_pylist(), ["id"])["id"].equals(expected["id"])
    others.append(after)
    assert len(set(lineage(after)["_rowid"].to_pylist())) == after.count_rows()


def test_a_rewrite_whose_row_ids_would_swell_the_manifest_is_refused(tmp_path):
    dataset = others.build(tmp_path, stable=True)
    estimate, files = recluster(dataset, dry_run=True).manifest_bytes, tables.files(tmp_path)
    with pytest.raises(UnsupportedTableError, match="max_manifest_bytes"):
        recluster(dataset, max_manifest_bytes=estimate - 1)
    assert tables.files(tmp_path) == files
    recluster(dataset, max_manifest_bytes=estimate)
    assert tables.latest(dataset).version > dataset.version


def test_old_versions_tags_branches_and_clones_read_as_before(live_table, tmp_path):
    live_table.tags.create("before", live_table.version)
    views = [
        lambda: lance.dataset(live_table.uri, version="before"),
        lambda: lance.dataset(live_table.uri, version=8),
        lambda: live_table.checkout_version(("side", None)),
        lambda: lance.dataset(tmp_path / "clone"),
    ]
    others.delete(live_table.create_branch("side"))
    live_table.shallow_clone(str(tmp_path / "clone"), live_table.version)
    before = [view().to_table(with_row_id=True) for view in views]
    merge(live_table)
    recluster(live_table)
    for view, rows in zip(views, before, strict=True):
        assert view().to_table(with_row_id=True).equals(rows)
        judges.assert_indices_answer_rightly(view())


@pytest.mark.parametrize("job", [recluster, merge])
@pytest.mark.parametrize("kind", ["clone", "branch"])
def test_a_job_on_a_clone_or_branch_leaves_its_parent_alone(live_table, tmp_path, kind, job):
    def parents_files():
        return [path for path in tables.files(live_table.uri) if not path.startswith("tree/")]

    if kind == "clone":
        child = live_table.shallow_clone(str(tmp_path / "clone"), live_table.version)
    else:
        child = live_table.create_branch("side")
    files, meddler = parents_files(), Meddler(child, others.delete)
    assert job(child, on_progress=meddler.at("commit")).ok
    judges.assert_right_since(meddler.left)
    tables.assert_indices_cover_everything(tables.latest(child))
    assert parents_files() == files
    judges.assert_right(live_table, lance.dataset(live_table.uri))
