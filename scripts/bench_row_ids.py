"""What reordering costs a table with stable row ids: its manifest, opening it, and a commit.

python scripts/bench_row_ids.py --cache /tmp/bench
"""

import statistics

import lance
from benchlib import argument_parser, cached, copy_of, print_table, timed

import raylance
from raylance.cli.sample_table import mixture
from raylance.units import format_bytes

ROWS = 1_000_000


def build(path, appends):
    for batch in mixture(ROWS, 16, ROWS // appends):
        mode = "append" if path.exists() else "create"
        dataset = lance.write_dataset(batch, path, mode=mode, enable_stable_row_ids=True)
    dataset.create_index("v", "IVF_FLAT", num_partitions=256)


def costs(path, repeat):
    row = lance.dataset(path).head(1)
    opening = statistics.median(timed(lance.dataset, path)[0] for _ in range(repeat))
    appending = statistics.median(
        timed(lance.write_dataset, row, path, mode="append")[0] for _ in range(repeat)
    )
    newest = min(path.glob("_versions/*.manifest"))
    return [format_bytes(newest.stat().st_size), 1000 * opening, 1000 * appending]


def main():
    arguments = argument_parser(__doc__).parse_args()
    rows = []
    for appends in (1, 20):
        table = cached(
            arguments.cache / f"row-ids-{appends}.lance", lambda p, n=appends: build(p, n)
        )
        with copy_of(table) as before, copy_of(table) as after:
            foretold = raylance.recluster(after, "v", dry_run=True).manifest_bytes
            seconds, _ = timed(raylance.recluster, after, "v")
            rows.append([appends, "as written", *costs(before, arguments.repeat), "", ""])
            rows.append(
                [
                    appends,
                    "reclustered",
                    *costs(after, arguments.repeat),
                    format_bytes(foretold),
                    seconds,
                ]
            )
    header = ["writes", "", "manifest", "open, ms", "append, ms", "dry run said", "recluster, s"]
    print_table(f"{ROWS:,} rows with stable row ids", header, rows)


if __name__ == "__main__":
    main()
