"""Damage to index segments, made with stock pylance and committed so that readers see it."""

import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import lance
from lance.file import LanceFileReader, LanceFileWriter

from raylance.storage.location import Location
from raylance.table.snapshot import Table


def snapshot_of(dataset):
    return Table(Location(dataset.uri)).latest()


def folder_of(segment):
    return Path(segment.folder.root, segment.folder.path)


def read(path):
    return LanceFileReader(str(path)).read_all().to_table()


def rewrite(path, change):
    """Replace a Lance file's table with `change(table)`, and keep its global buffers."""
    reader, table = LanceFileReader(str(path)), change(read(path))
    buffers = [
        reader.read_global_buffer(n) for n in range(1, len(reader.metadata().global_buffers))
    ]
    path.unlink()
    with LanceFileWriter(str(path), table.schema) as writer:
        writer.write_batch(table)
        for buffer in buffers:
            writer.add_global_buffer(buffer)


def with_column(table, name, values):
    return table.set_column(table.schema.get_field_index(name), table.field(name), [values])


def replace_segments(dataset, name, file=None, change=None, which=slice(None), **metadata):
    """Swap segments for copies with one file changed, or with other `lance.Index` fields."""
    snapshot = snapshot_of(dataset)
    old, new = [], []
    for segment in snapshot.indices[name][which]:
        old.append(segment.to_lance())
        new.append(replace(old[-1], uuid=str(uuid.uuid4()), files=None, **metadata))
        folder = shutil.copytree(folder_of(segment), folder_of(segment).with_name(new[-1].uuid))
        if file:
            rewrite(folder / file, change)
    swap = lance.LanceOperation.CreateIndex(new, old)
    return lance.LanceDataset.commit(dataset.uri, swap, read_version=snapshot.version)
