"""Draws docs/before-after.svg from the mixture table, as written and reclustered.

python scripts/draw_before_after.py --cache /tmp/bench
"""

from pathlib import Path

import bench_tables
import numpy as np
from benchlib import argument_parser, copy_of

import raylance
from raylance.cli.sample_table import query_cost, sample_queries
from raylance.health.io_cost import Files
from raylance.health.partitions import Partitions
from raylance.table.resolve import locate, open_latest

WIDTH, HEIGHT, DOTS, K = 360, 170, 2400, 1000
# An image cannot tell its page's colours, so these have contrast on both white and black.
GREY, BLUE, ORANGE = "#7d8590", "#3f87e0", "#e8590c"


def dots(path, query):
    """Places from 0 to 1, in the table and among the partitions: of some rows, and of the hits."""
    snapshot = open_latest(locate(path, None))
    space = Files.of(snapshot).space
    index = Partitions.of(snapshot, "v_idx", space)
    rng = np.random.default_rng(0)
    down = np.empty(space.size)
    for partition, sample in index.sample(range(len(index.sizes))).items():
        down[sample.rows] = index.starts[partition] + index.shares[partition] / 2
    nearest = {"column": "v", "q": query, "k": K, "nprobes": 20}
    found = snapshot.dataset.to_table(["_distance"], nearest=nearest, with_row_id=True)
    chosen = rng.choice(space.size, DOTS, replace=False), space.numbers(found["_rowid"].to_numpy())
    return [np.column_stack([rows / space.size, down[rows]]) for rows in chosen]


def panel(left, title, path, queries):
    reads = query_cost(path, queries, K).reads
    rows, hits = (
        "".join(
            f"M{x} {y}h0"
            for x, y in np.unique((places * (WIDTH, HEIGHT)).round().astype(int), axis=0)
        )
        for places in dots(path, queries[0])
    )
    return f"""<g transform="translate({left} 30)">
<text y="-12" font-size="16" font-weight="bold">{title}</text>
<text x="{WIDTH}" y="-12" text-anchor="end" font-size="16" font-weight="bold" fill="{ORANGE}">
{reads:,.0f} reads for a top-{K:,}</text>
<rect x="-3" y="-3" width="{WIDTH + 6}" height="{HEIGHT + 6}" fill="none" stroke="{GREY}"/>
<path stroke="{BLUE}" stroke-width="2" d="{rows}"/>
<path stroke="{ORANGE}" stroke-width="3.5" d="{hits}"/>
<text y="{HEIGHT + 20}">file position →</text>
</g>"""


def main():
    path = bench_tables.mixture(argument_parser(__doc__).parse_args().cache)
    queries = sample_queries(path, 100)
    with copy_of(path) as copy:
        raylance.recluster(copy, "v", engine="local")
        before = panel(28, "As written", path, queries)
        after = panel(WIDTH + 62, "Reclustered", copy, queries)
    width, height = 2 * WIDTH + 68, HEIGHT + 58
    svg = f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"
 font-family="system-ui, sans-serif" font-size="13" fill="{GREY}" stroke-linecap="round">
<title>Index partitions against file position, before and after reclustering</title>
<text transform="translate(15 28) rotate(-90)" text-anchor="end">← index partition</text>
{before}
{after}
<text x="{width - 6}" y="{HEIGHT + 50}" text-anchor="end"><tspan fill="{BLUE}">● rows</tspan>
<tspan dx="8" fill="{ORANGE}">● one query's results</tspan></text>
</svg>
"""
    (Path(__file__).parent.parent / "docs/before-after.svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
