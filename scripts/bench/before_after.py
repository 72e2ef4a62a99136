"""Draw docs/before-after.svg from the mixture table, as written and reclustered.

python scripts/bench before_after --cache /tmp/bench

At `--tiny`, the picture goes into the cache instead.
"""

import lance
import numpy as np
import pyarrow as pa

import raylance
from bench import SCRIPTS, tables
from bench.harness import copy_of, print_table, sized
from raylance.cli.sample_table import query_cost, sample_queries

WIDTH, HEIGHT, DOTS, K = 360, 170, 2400, 1000
# An image cannot tell its page's colours, so these have contrast on both white and black.
GREY, BLUE, ORANGE = "#7d8590", "#3f87e0", "#e8590c"


def heights(path):
    """For each id, the middle of its partition in a reclustered table, from 0 to 1."""
    dataset, centroids = lance.dataset(path), tables.centroids(path)
    batches = (pa.table(batch) for batch in dataset.to_batches(["v"]))
    partitions = np.concatenate([tables.nearest_centroids(rows, centroids) for rows in batches])
    positions = (np.arange(len(partitions)) + 0.5) / len(partitions)
    middles = np.bincount(partitions, positions)[partitions] / np.bincount(partitions)[partitions]
    return middles[dataset.to_table(["id"])["id"].to_numpy().argsort()]


def dots(path, query, height_by_id):
    """The coordinates, from 0 to 1, of some rows and of a query's results."""
    dataset = lance.dataset(path)
    ids = dataset.to_table(["id"])["id"].to_numpy()
    nearest = {"column": "v", "q": query, "k": K, "nprobes": 20}
    found = dataset.to_table(["id", "_distance"], nearest=nearest)["id"].to_numpy()
    chosen = np.random.default_rng(0).choice(len(ids), DOTS, replace=False), ids.argsort()[found]
    return [np.column_stack([rows / len(ids), height_by_id[ids[rows]]]) for rows in chosen]


def panel(left, title, reads, coordinates):
    rows, results = (
        "".join(
            f"M{x} {y}h0" for x, y in np.unique((xy * (WIDTH, HEIGHT)).round().astype(int), axis=0)
        )
        for xy in coordinates
    )
    return f"""<g transform="translate({left} 30)">
<text y="-12" font-size="16" font-weight="bold">{title}</text>
<text x="{WIDTH}" y="-12" text-anchor="end" font-size="16" font-weight="bold" fill="{ORANGE}">
{reads:,.0f} reads for a top-{K:,}</text>
<rect x="-3" y="-3" width="{WIDTH + 6}" height="{HEIGHT + 6}" fill="none" stroke="{GREY}"/>
<path stroke="{BLUE}" stroke-width="2" d="{rows}"/>
<path stroke="{ORANGE}" stroke-width="3.5" d="{results}"/>
<text y="{HEIGHT + 20}">file position →</text>
</g>"""


def run(args):
    path = tables.mixture(args.cache)
    queries = sample_queries(path, sized(100, 1))
    with copy_of(path) as copy:
        raylance.recluster(copy, "v", engine="local")
        height_by_id = heights(copy)
        reads = [query_cost(table, queries, K).reads for table in (path, copy)]
        before = panel(28, "As written", reads[0], dots(path, queries[0], height_by_id))
        after = panel(WIDTH + 62, "Reclustered", reads[1], dots(copy, queries[0], height_by_id))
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
    file = sized(SCRIPTS.parent / "docs", args.cache) / "before-after.svg"
    file.write_text(svg, encoding="utf-8")
    print_table(f"Reads, as drawn in {file}", ["As written", "Reclustered"], [reads])
