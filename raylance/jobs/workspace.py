"""A rewrite's folder beside the table: its scratch, its checkpoints, and a list of its files.

    _raylance/<name>/baseline.json   the version that it reads; written first
    _raylance/<name>/steps/          a checkpoint for each finished step, named by its inputs
    _raylance/<name>/claims/         files that it made in the table's own folders
    _raylance/<name>/scratch/

Every file but a checkpoint has a name of its own, so two drivers may share a workspace.
"""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from raylance.commit.changes import Baseline
from raylance.table.location import Location, in_parallel, missing
from raylance.table.snapshot import Snapshot, Table

FOLDER = "_raylance"
_BASELINE = "baseline.json"


def digest(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]


def _read_json(file: Location) -> Any:
    return json.loads(file.read().to_pybytes())


@dataclass(frozen=True)
class Checkpoint:
    root: Location
    file: Location

    def save(self, result: Any, files: Iterable[Location] = ()) -> None:
        saved = {"result": result, "files": [file.path for file in files]}
        self.file.write(json.dumps(saved).encode())

    def load(self) -> Any:
        """The step's result, or None if it did not finish or a file of it has been removed."""
        if not self.file.exists():
            return None
        saved = _read_json(self.file)
        return None if missing([self.root / path for path in saved["files"]]) else saved["result"]

    def get(self, step: Callable[[], tuple[Any, Iterable[Location]]]) -> Any:
        """Load the result, or else run the step, which returns it with its files."""
        result = self.load()
        if result is None:
            result, files = step()
            self.save(result, files)
        return result


@dataclass(frozen=True)
class Workspace:
    table: Table
    name: str

    @staticmethod
    def create(baseline: Baseline, table: Table, signature: str) -> "Workspace":
        described = asdict(baseline)
        workspace = Workspace(table, f"{signature}-{digest(described)}")
        (workspace.folder / _BASELINE).write(json.dumps(described).encode())
        return workspace

    @staticmethod
    def all_of(table: Table) -> list["Workspace"]:
        names = {path.partition("/")[0] for path in (table.root / FOLDER).files()}
        return [Workspace(table, name) for name in sorted(names)]

    @property
    def folder(self) -> Location:
        return self.table.root / FOLDER / self.name

    @property
    def scratch(self) -> Location:
        return self.folder / "scratch"

    def baseline(self) -> Baseline | None:
        file = self.folder / _BASELINE
        return Baseline.from_json(_read_json(file)) if file.exists() else None

    def is_void(self, latest: Snapshot) -> bool:
        """Whether nobody can commit this work any more, perhaps because it has been committed."""
        baseline = self.baseline()
        return baseline is None or baseline.why_void(latest) is not None

    def checkpoint(self, step: str, *inputs: Any) -> Checkpoint:
        return Checkpoint(self.table.root, self.folder / "steps" / f"{step}-{digest(*inputs)}.json")

    def claim(self, files: Sequence[Location]) -> None:
        """Note files or index folders that are to be deleted if no version comes to use them."""
        if files:
            paths = json.dumps([file.path for file in files]).encode()
            (self.folder / "claims" / f"{uuid.uuid4().hex}.json").write(paths)

    def remove(self, latest: Snapshot) -> None:
        """Only for a void workspace: a commit in flight may need the files of any other."""
        claims, root = self.folder / "claims", self.table.root
        listed = in_parallel(_read_json, [claims / name for name in claims.files()])
        baseline = self.baseline()
        delete_unused(
            latest,
            [root / path for paths in listed for path in paths],
            baseline.version if baseline else None,
        )
        self.folder.delete_folder()


def delete_unused(latest: Snapshot, files: list[Location], since: int | None) -> None:
    """Delete the files and index folders that no version from `since` on refers to."""
    unused = {file.path: file for file in files}
    for segment in latest.segments:
        unused.pop(segment.folder.path, None)
    for fragment in latest.fragments.values():
        for file in fragment.files:
            unused.pop(f"data/{file.path}", None)
    if not unused:
        return
    for batch in latest.dataset.tracked_files(min_version=since):
        for path in batch["path"].unique().to_pylist():
            unused.pop(path, None)
            unused.pop("/".join(path.split("/")[:2]), None)
    in_parallel(_delete, unused.values())


def _delete(file: Location) -> None:
    if file.path.startswith("_indices/"):
        file.delete_folder()
    else:
        file.delete()
