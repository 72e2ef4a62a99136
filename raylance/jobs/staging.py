"""A private shallow clone that has the new fragments, on which Lance's builders can index them."""

import copy
import uuid
from dataclasses import replace

import lance
from lance import LanceOperation

from raylance.commit.steps import rewrite_groups
from raylance.indices.moves import AddressMap
from raylance.table.location import Location
from raylance.table.snapshot import Snapshot, Table


def stage(
    snapshot: Snapshot,
    address_map: AddressMap,
    fragments: list[lance.FragmentMetadata],
    scratch: Location,
) -> Snapshot:
    """A detached commit would do too, but tables with the older manifest names cannot have one."""
    source, options = snapshot.table, snapshot.table.storage_options
    root = Location(f"{scratch.root}/{scratch.path}/{uuid.uuid4().hex}", scratch.options)
    # A dataset of its own: while one is cloned, no other thread may use it.
    cloned = source.open(snapshot.version).shallow_clone(root.root, snapshot.version, options)
    clone = Snapshot(Table(root, source.call), cloned)
    base = next(id_ for id_ in cloned.base_paths() if id_ not in snapshot.dataset.base_paths())
    borrowed = [replace(f, files=list(map(copy.copy, f.files))) for f in fragments]
    for file in (file for fragment in borrowed for file in fragment.files):
        file.base_id = base
    old = address_map.old_fragments & clone.fragment_ids
    operation = LanceOperation.Rewrite(rewrite_groups(clone, old, old.min(), borrowed), [])
    staged = lance.LanceDataset.commit(cloned, operation, clone.version, storage_options=options)
    return Snapshot(clone.table, staged)
