"""What reordering costs a table with stable row ids: its manifest, opening it, and a commit.

python scripts/bench row_ids --cache /tmp/bench
"""

import statistics
from functools import partial

import lance

import raylance
from bench.harness import cached, copy_of, print_table, sized, timed
from raylance.cli.sample_table import mixture
from raylance.units import format_bytes


def build(path, rows, appends):
    for batch in mixture(rows, 16, rows // appends):
        mode = "append" if path.exists() else "create"
        dataset = lance.write_dataset(batch, path, mode=mode, enable_stable_row_ids=True)
    dataset.create_index("v", "IVF_FLAT", num_partitions=sized(256, 4))


def costs(path, repeat):
    row = lance.dataset(path).head(1)
    opening = statistics.median(timed(lance.dataset, path)[0] for _ in range(repeat))
    appending = statistics.median(
        timed(lance.write_dataset, row, path, mode="append")[0] for _ in range(repeat)
    )
    newest = min(path.glob("_versions/*.manifest"))
    return [format_bytes(newest.stat().st_size), 1000 * opening, 1000 * appending]


def run(args):
    rows, count = [], sized(1_000_000, 1_000)
    for appends in (1, sized(20, 2)):
        write = partial(build, rows=count, appends=appends)
        table = cached(args.cache / f"row-ids-{appends}.lance", write)
        with copy_of(table) as before, copy_of(table) as after:
            predicted = format_bytes(raylance.recluster(after, "v", dry_run=True).manifest_bytes)
            seconds, _ = timed(raylance.recluster, after, "v")
            rows.append([appends, "as written", *costs(before, args.repeat), "", ""])
            rows.append([appends, "reclustered", *costs(after, args.repeat), predicted, seconds])
    header = ["writes", "", "manifest", "open, ms", "append, ms", "dry run said", "recluster, s"]
    print_table(f"{count:,} rows with stable row ids", header, rows)
