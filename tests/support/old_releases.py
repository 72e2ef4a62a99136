"""Tables that earlier releases of pylance wrote."""

import tarfile
from pathlib import Path


def unpack(folder, release, name):
    archives = Path(__file__).parents[1] / "old_tables"
    with tarfile.open(archives / f"pylance-{release}.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}.lance")]
        archive.extractall(folder, members, filter="data")
    return folder / f"{name}.lance"
