"""Which values a vector or full-text index may leave out."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylance.indices.words import tokenizer
from raylance.jobs.checks.claims import Claim
from raylance.kernels.arrays import Array, Mask


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def lengths_of(lists: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def is_indexable(claim: Claim, values: pa.Array) -> Mask:
    """Whether each value is certain to get an entry."""
    if is_list(values.type):
        rows = np.repeat(np.arange(len(values)), lengths_of(values))
        indexable = rows[is_indexable(claim, pc.list_flatten(values))]
        return np.bincount(indexable, minlength=len(values)) > 0
    found = np.zeros(len(values), np.bool_)
    valid, settings = values.is_valid().to_numpy(zero_copy_only=False), claim.settings
    if claim.segment.kind == "vector":
        found[valid] = _are_usable(matrix_of(values.drop_null()), settings.get("metric_type"))
    elif is_text(values.type) and settings.get("lance_tokenizer") in (None, "text"):
        distinct = values.cast(pa.large_string()).drop_null().dictionary_encode()
        has_tokens = _have_tokens(distinct.dictionary.to_pylist(), settings)
        found[valid] = has_tokens[distinct.indices.to_numpy()]
    return found


def matrix_of(vectors: pa.Array) -> Array:
    """As 32-bit floats, in which Lance works out distances. A null element becomes NaN."""
    if isinstance(vectors, pa.ExtensionArray):
        vectors = vectors.storage
    flat = vectors.flatten()
    if isinstance(flat, pa.ExtensionArray) or pa.types.is_fixed_size_binary(flat.type):
        halves = getattr(flat, "storage", flat).view(pa.uint16()).fill_null(0x7FC0).to_numpy()
        elements = (halves.astype(np.uint32) << 16).view(np.float32)  # bfloat16
    else:
        elements = flat.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    matrix: Array = elements.reshape(len(vectors), vectors.type.list_size)
    return matrix


def _are_usable(matrix: Array, metric: str | None) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        squared = np.square(matrix).sum(axis=1)
    # An index that does not record its metric may be a cosine one.
    return np.isfinite(squared) & ((squared > 0) | (metric not in ("COSINE", None)))


def _have_tokens(texts: list[str], settings: dict[str, Any]) -> Mask:
    words_of = tokenizer(settings)
    return np.array([bool(words_of(text)) for text in texts], np.bool_)
