"""Builds an index anew in the format that this pylance writes, with the parameters that it has."""

from raylance.indices.builders import Builder
from raylance.table.segments import Segment


def build_upgraded(builder: Builder, name: str) -> Segment:
    """One uncommitted segment for every fragment of the builder's snapshot."""
    raise NotImplementedError
