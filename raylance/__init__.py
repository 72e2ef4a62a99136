"""Optimize Lance tables in place, on Ray."""

from raylance.api import inspect, merge_indices, optimize, recluster, verify
from raylance.errors import (
    CommitFailedError,
    CommitOutcomeUnknownError,
    ConflictError,
    InvalidInputError,
    InvariantError,
    RaylanceError,
    StorageError,
    UnsupportedTableError,
)
from raylance.health.findings import Health
from raylance.maintenance import maintain
from raylance.maintenance_log import Maintenance
from raylance.report import Action, IndexOutcome, Progress, Report
from raylance.searching import search
from raylance.verification import Problem, Verification

__version__ = "0.3.0"
__all__ = [
    "Action",
    "CommitFailedError",
    "CommitOutcomeUnknownError",
    "ConflictError",
    "Health",
    "IndexOutcome",
    "InvalidInputError",
    "InvariantError",
    "Maintenance",
    "Problem",
    "Progress",
    "RaylanceError",
    "Report",
    "StorageError",
    "UnsupportedTableError",
    "Verification",
    "inspect",
    "maintain",
    "merge_indices",
    "optimize",
    "recluster",
    "search",
    "verify",
]
