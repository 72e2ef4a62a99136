"""A job that commits a merge removes the files of another that is still merging the same index."""

import judges
import lance
import others
import pytest
import tables

from raylance.storage.location import Location


@pytest.mark.parametrize("removal", ["half done", "done"])
@pytest.mark.parametrize("writer", ["open", "not yet open"])
def test_the_loser_rebases_and_leaves_nothing(tmp_path, monkeypatch, removal, writer):
    dataset = tables.write(tmp_path, tables.rows(100), 1)
    dataset.create_scalar_index("number", "BTREE")
    others.append(dataset)
    create, delete = Location.create_lance, Location.delete_folder

    def all_but_workspaces(folder):
        if removal == "done" or not folder.path.startswith("_raylance/"):
            delete(folder)

    def overtaken(file, *args, **options):
        if not file.path.startswith("_indices/"):
            return create(file, *args, **options)
        monkeypatch.undo()
        opened = create(file, *args, **options) if writer == "open" else None
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(Location, "delete_folder", all_but_workspaces)
            assert others.merge(tmp_path).indices[0].action == "merged"
        return opened or create(file, *args, **options)

    monkeypatch.setattr(Location, "create_lance", overtaken)
    report = others.merge(tmp_path)
    assert report.ok, report.indices
    assert report.redone
    assert lance.dataset(tmp_path).version == dataset.version + 1
    judges.assert_finished(dataset)
