"""Which codec reads a segment."""

import importlib

from raylance.indices.codec import Codec
from raylance.table.segments import Segment

# By segment kind. A module is imported when a table needs it, since some load numba.
_MODULES = {
    "bitmap": "bitmap.codec",
    "btree": "btree.codec",
    "inverted": "inverted",
    "labellist": "bitmap.codec",
    "vector": "ivf.codec",
}


def codec_for(*segments: Segment) -> Codec | None:
    """The codec that knows all these segments, or None: then they are left to Lance's builders."""
    kinds = {segment.kind for segment in segments}
    if len(kinds) != 1 or not kinds <= _MODULES.keys():
        return None
    codec: Codec = importlib.import_module(f"raylance.indices.{_MODULES[kinds.pop()]}").CODEC
    return codec if all(codec.recognizes(segment) for segment in segments) else None
