"""Writes column names and values as Lance's SQL reads them."""

import json
import math
import re

import pyarrow as pa

_LONGEST_LITERAL = 1000


def quoted_names(path: str) -> list[str]:
    """The names in a column's path, each quoted: Lance leaves even SQL's own words bare."""
    names = re.findall(r"`(?:[^`]|``)*`|[^.]+", path)
    return [name if name.startswith("`") else f"`{name}`" for name in names]


def literal_list(values: pa.Array) -> str:
    """Join the distinct values with commas, leaving out those that have no literal."""
    kind = values.type
    literals: list[str | None]
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        integer, name = f"Int{kind.bit_width}", quoted(_temporal_name(kind))
        numbers = values.view(pa.type_for_alias(integer.lower())).to_pylist()
        literals = [f"arrow_cast(arrow_cast({n}, '{integer}'), {name})" for n in numbers]
    elif pa.types.is_decimal(kind):
        name = f"'Decimal{kind.bit_width}({kind.precision}, {kind.scale})'"
        literals = [f"arrow_cast('{value:f}', {name})" for value in values.to_pylist()]
    else:
        literals = [literal_of(value) for value in values.to_pylist()]
    return ", ".join(sorted({literal for literal in literals if literal}))


def _temporal_name(kind: pa.DataType) -> str:
    if pa.types.is_date(kind):
        return f"Date{kind.bit_width}"
    if pa.types.is_time(kind):
        return f"Time{kind.bit_width}({kind.unit})"
    if pa.types.is_duration(kind):
        return f"Duration({kind.unit})"
    return (
        f"Timestamp({kind.unit}, {json.dumps(kind.tz)})" if kind.tz else f"Timestamp({kind.unit})"
    )


def literal_of(value: object) -> str | None:
    if isinstance(value, int) or is_finite(value):
        return repr(value)
    if not isinstance(value, str | bytes) or len(value) > _LONGEST_LITERAL:
        return None
    return quoted(value) if isinstance(value, str) else f"X'{value.hex()}'"


def is_finite(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
