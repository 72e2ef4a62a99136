"""Run the jobs on a real S3 server (scripts/s3_server.py), on both engines. Stock pylance judges.

The tests use moto, which imitates S3. This script needs Ceph, and takes a few minutes.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.exceptions
import lance

import raylance

sys.path.append(str(Path(__file__).parents[1]))
import bench.harness  # first: it confines Ray, and puts tests/support on the path
import judges
import others
import s3_server
import tables

RACERS = 16


def check_conditional_put(endpoint, bucket):
    """Every commit rests on this: of several writers of one name, exactly one succeeds."""
    s3 = s3_server.client(endpoint)

    def wins(key):
        with contextlib.suppress(botocore.exceptions.ClientError):
            return s3.put_object(Bucket=bucket, Key=key, Body=b"mine", IfNoneMatch="*")

    with ThreadPoolExecutor(RACERS) as pool:
        for race in range(10):
            assert sum(map(bool, pool.map(wins, [f"race/{race}"] * RACERS))) == 1


def assert_finished(expected, options):
    judges.assert_finished(expected, storage_options=options["storage_options"])
    verification = raylance.verify(expected.uri, **options)
    assert verification.ok, verification.problems


def assert_clustered(dataset):
    # With stable row ids, rows near the edge of a partition may trade places with the next one's.
    if not dataset.has_stable_row_ids:
        tables.assert_clustered(dataset)


def check_merge_indices(dataset, options):
    assert raylance.merge_indices(dataset.uri, **options).ok
    assert set(tables.segment_counts(tables.latest(dataset)).values()) == {1}
    assert_finished(dataset, options)


def check_recluster(dataset, options, **budgets):
    report = raylance.recluster(dataset.uri, "v", **options, **budgets)
    assert report.rows_rewritten == dataset.count_rows()
    assert_clustered(tables.latest(dataset))
    assert_finished(dataset, options)
    assert raylance.recluster(dataset.uri, "v", **options).rows_rewritten == 0


def check_recluster_through_scratch(dataset, options):
    check_recluster(dataset, options, shuffle_budget="512KiB", target_rows_per_fragment=5_000)


def check_recluster_beside_a_writer(dataset, options):
    """Rows are deleted as each phase of the job starts, so its commit must be rebased."""
    doomed, phases = iter(others.some_ids(dataset)), set()
    left = set(tables.ids(dataset))

    def delete(progress):
        if progress.phase not in phases:
            phases.add(progress.phase)
            tables.latest(dataset).delete(f"id = {(id_ := next(doomed))}")
            left.discard(id_)

    raylance.recluster(dataset.uri, "v", on_progress=delete, **options)
    after = tables.latest(dataset)
    assert len(phases) > 1
    assert set(tables.ids(after)) == left
    assert_clustered(after)
    assert_finished(after, options)


def optimized(dataset, options, **bounds):
    """The kinds of work that `optimize` did, after which the table is right and needs no more."""
    report = raylance.optimize(dataset.uri, **options, **bounds)
    assert report.ok
    judges.assert_right(dataset)
    assert raylance.verify(dataset.uri, **options).ok
    assert not any(judges.unindexed_rows(tables.latest(dataset)).values())
    assert not any(action.done for action in raylance.optimize(dataset.uri, **options).actions)
    return {action.kind for action in report.actions if action.done}


def check_optimize_compacts(dataset, options):
    dataset.delete("id % 4 = 0")
    assert "compact" in optimized(dataset, options)


def check_optimize_keeps_the_order(dataset, options):
    raylance.recluster(dataset.uri, "v", **options)
    for _ in range(3):
        others.append(tables.latest(dataset), 500)
        assert raylance.optimize(dataset.uri, **options).ok
    others.append(dataset := tables.latest(dataset), 500)
    dataset.delete("id % 97 = 0")
    assert "sort" in optimized(dataset, options)
    # Each run is one fragment here, so some of the five were merged.
    assert len(tables.latest(dataset).get_fragments()) < 5


def check_optimize_frees_old_versions(dataset, options):
    raylance.recluster(dataset.uri, "v", **options)
    rows, stored = dataset.to_table(), tables.files(dataset.uri, options["storage_options"])
    time.sleep(2)
    assert raylance.optimize(dataset.uri, retention="1s", **options).bytes_freed
    assert len(tables.files(dataset.uri, options["storage_options"])) < len(stored)
    after = tables.latest(dataset)
    assert after.to_table().sort_by("id").equals(rows.sort_by("id"))
    judges.assert_indices_answer_rightly(after, rows)


def check_search(dataset, options):
    raylance.recluster(dataset.uri, "v", **options)
    query, stored = tables.vectors(1, seed=7)[0], options["storage_options"]
    found = raylance.search(dataset.uri, "v", query, 8_500, nprobes=4, storage_options=stored)
    nearest = {"column": "v", "q": query, "k": 8_500, "nprobes": 4}
    assert found.equals(tables.latest(dataset).to_table(nearest=nearest))


def check_verify_sees_damage(dataset, options):
    segment = tables.user_indices(dataset)["label_idx"].segments[0]
    bucket, _, prefix = dataset.uri.removeprefix("s3://").partition("/")
    key = f"{prefix}/_indices/{segment.uuid}/bitmap_page_lookup.lance"
    s3_server.client(options["storage_options"]["aws_endpoint"]).delete_object(
        Bucket=bucket, Key=key
    )
    assert not raylance.verify(dataset.uri, **options).ok


CHECKS = [
    check_merge_indices,
    check_recluster,
    check_recluster_through_scratch,
    check_recluster_beside_a_writer,
    check_optimize_compacts,
    check_optimize_keeps_the_order,
    check_optimize_frees_old_versions,
    check_search,
    check_verify_sees_damage,
]


def run_checks(endpoint, template, engine):
    options = {"storage_options": s3_server.storage_options(endpoint), "engine": engine}
    bucket = s3_server.new_bucket(endpoint)
    for check in CHECKS:
        name = check.__name__.removeprefix("check_")
        uri = s3_server.upload(endpoint, template, f"{bucket}/{name}")
        dataset = lance.dataset(uri, storage_options=options["storage_options"])
        seconds, _ = bench.harness.timed(check, dataset, options)
        print(f"ok: {name}, {template.name}, {engine} ({seconds:.1f} s)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", choices=["local", "ray"], default=["local", "ray"])
    engines = parser.parse_args().engine
    with s3_server.running() as endpoint, tempfile.TemporaryDirectory() as folder:
        check_conditional_put(endpoint, s3_server.new_bucket(endpoint).removeprefix("s3://"))
        print("ok: conditional put", flush=True)
        if "ray" in engines:
            bench.harness.start_ray(num_cpus=2, object_store_memory=1 << 30)
        for name, is_stable in {"addresses": False, "stable row ids": True}.items():
            others.build(template := Path(folder, name), is_stable, count=9_000)
            for engine in engines:
                run_checks(endpoint, template, engine)


if __name__ == "__main__":
    main()
