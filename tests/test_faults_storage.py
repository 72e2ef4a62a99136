"""A store that throttles, hangs, refuses, or loses its replies."""

import itertools
import time

import judges
import lance
import others
import pytest
import stores
import tables

from raylance.errors import CommitFailedError, CommitOutcomeUnknownError

JOBS = pytest.mark.parametrize("job", [others.recluster, others.merge])
MAIN_COMMIT = {others.recluster: "Rewrite", others.merge: "CreateIndex"}


class Store:
    """A small table on S3. Only jobs go through the proxy, and only raylance retries for them."""

    def __init__(self, s3, proxy):
        self.proxy, self.direct = proxy, s3.storage_options
        data = tables.rows(300).select(["id", "v", "number", "label"])
        self.dataset = tables.write(s3.uri, data, 1, storage_options=self.direct)
        others.append(tables.index_vectors(self.dataset, num_partitions=2))
        self.in_main_commit = False

    def run(self, job, **options):
        def note(progress):
            self.in_main_commit = progress.phase == "commit" and not progress.done

        options |= self.direct | {"aws_endpoint": self.proxy.endpoint, "client_max_retries": "0"}
        return job(self.dataset.uri, storage_options=options, on_progress=note)

    def at_commit(self, fault, then=None, times=1):
        """Give the main commit this fault, and each later request the fault `then`."""
        hit = []

        def choose(request):
            if request.is_commit and self.in_main_commit and len(hit) < times:
                hit.append(request)
                return fault
            return then if hit else None

        self.proxy.fault = choose
        return hit

    def assert_committed_once(self, job):
        versions = range(self.dataset.version + 1, self.dataset.latest_version + 1)
        kinds = [type(self.dataset.read_transaction(v).operation).__name__ for v in versions]
        assert kinds.count(MAIN_COMMIT[job]) == 1
        judges.assert_finished(self.dataset, storage_options=self.direct)


@pytest.fixture
def store(s3, s3_endpoint, monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 100))  # our back-off
    with stores.Proxy(s3_endpoint) as proxy:
        yield Store(s3, proxy)


@JOBS
def test_a_job_outlasts_throttling_and_time_outs(store, job):
    count, faults = itertools.count(), []

    def fault(request):
        number = next(count)
        faults.append(stores.HANG if number == 30 else 503 if number % 23 == 3 else None)
        return faults[-1]

    store.proxy.fault = fault
    assert store.run(job, timeout="1s").ok
    assert {stores.HANG, 503} <= set(faults)
    judges.assert_right(store.dataset)
    tables.assert_indices_cover_everything(tables.latest(store.dataset))


@JOBS
def test_a_commit_whose_reply_is_lost_is_made_once_and_keeps_its_files(store, job):
    hit = store.at_commit(stores.LOSE_REPLY)
    report = store.run(job)
    assert hit
    assert report.ok
    assert report.redone == ()
    store.assert_committed_once(job)


@JOBS
@pytest.mark.parametrize("fault", [stores.LOSE_REPLY, 503], ids=["landed", "did not land"])
def test_an_unknown_outcome_deletes_nothing_and_a_rerun_settles_it(store, job, fault):
    store.at_commit(fault, then=403)
    with pytest.raises(CommitOutcomeUnknownError):
        store.run(job)
    judges.assert_right(store.dataset)
    kept = set(tables.files(store.dataset.uri, store.direct))
    store.proxy.fault = lambda request: None
    store.run(job)
    new = set(tables.files(store.dataset.uri, store.direct)) - kept
    assert not [path for path in new if path.startswith(("data/", "_indices/"))]
    store.assert_committed_once(job)


@JOBS
def test_a_refused_commit_fails_and_is_not_tried_again(store, job):
    hit = store.at_commit(403, times=99)
    with pytest.raises(CommitFailedError):
        store.run(job)
    assert len(hit) == 1
    after = lance.dataset(store.dataset.uri, storage_options=store.direct)
    assert after.fragment_ids() == store.dataset.fragment_ids()
    judges.assert_right(store.dataset, after)
