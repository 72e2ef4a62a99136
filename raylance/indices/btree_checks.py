"""Whether a BTREE's page lookup leads to its entries."""

import numpy as np
import pyarrow as pa

from raylance.indices.btree_files import DATA, Pages, read_entries
from raylance.kernels.fingerprints import hash_values
from raylance.kernels.sort_keys import first_descent
from raylance.table.location import Location

_MOST_PAGES_A_VALUE = 4


def entries_near(folder: Location, values: pa.Array) -> pa.Table:
    """The pages that can hold these values; for a frequent value, the first few."""
    pages = Pages.open(folder)
    values, reader = values.cast(pages.value_type), (folder / DATA).open_lance()
    found = (pages.lookup.any_of(values[at : at + 1]) for at in range(len(values)))
    numbers = sorted({page for some in found for page in some[:_MOST_PAGES_A_VALUE]})
    spans = (pages.rows_of(range(page, page + 1)) for page in numbers)
    tables = [reader.read_range(rows.start, len(rows)).to_table() for rows in spans]
    return pa.concat_tables(tables) if tables else pages.schema.empty_table()


def page_fault(folder: Location, rows: range) -> str | None:
    """What is wrong with the order of a span of whole pages, or with their bounds in the lookup."""
    pages = Pages.open(folder)
    start = max(rows.start - 1, 0)
    values = read_entries(folder, range(start, rows.stop)).column(0)
    if (at := first_descent(values)) is not None:
        return f"the values of page {(start + at) // pages.page_rows} are out of order"
    values = values[rows.start - start :]
    firsts = np.arange(0, len(values), pages.page_rows)
    stops = np.minimum(firsts + pages.page_rows, len(values))
    first_page = rows.start // pages.page_rows
    stated = pages.summary[first_page : first_page + len(firsts)]
    wrong = np.clip(values.null_count, firsts, stops) - firsts != stated["null_count"].to_numpy()
    for name, positions in (("min", firsts), ("max", stops - 1)):
        wrong |= hash_values(values.take(positions)) != hash_values(stated[name].combine_chunks())
    if wrong.any():
        return f"the lookup misstates page {first_page + int(wrong.argmax())}"
    return None
