"""Takes renewed credentials from the driver, which alone may be able to get them, to the workers.

Tasks carry the credentials that they start with. The actor that holds newer ones starts at the
first renewal, so a job that is shorter than its credentials has none, and it ends with the job.
"""

import asyncio
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from raylance.actors.committer import NAMESPACE, beside_this_process
from raylance.storage.credentials import Fetch, Lease, Options, courier

_POLL_SECONDS = 0.2
_REPLY_SECONDS = 30


class Keyring:
    """It is made empty, since Ray keeps the arguments that an actor was made with."""

    def __init__(self) -> None:
        self._options: Options = ()
        self._is_filled = asyncio.Event()

    async def put(self, options: Options) -> None:
        self._options = options
        self._is_filled.set()

    async def get(self) -> Options:
        await self._is_filled.wait()
        return self._options


@contextmanager
def renewed_credentials() -> Iterator[None]:
    """Keep up to date whatever credentials this thread sends to Ray meanwhile."""
    done, threads = threading.Event(), []
    fetches: dict[Lease, Fetch] = {}

    def send(lease: Lease) -> Fetch:
        if lease not in fetches:
            name = f"keyring-{uuid.uuid4().hex}"
            fetches[lease] = partial(_ask, name)
            work = partial(_publish, lease, lease.current(), name, done)
            threads.append(threading.Thread(target=work, daemon=True))
            threads[-1].start()
        return fetches[lease]

    token = courier.set(send)
    try:
        yield
    finally:
        courier.reset(token)
        done.set()
        for thread in threads:
            thread.join()


def _publish(lease: Lease, sent: Options, name: str, done: threading.Event) -> None:
    keyring: Any = None
    while not done.wait(_POLL_SECONDS):
        if (options := lease.current()) == sent:
            continue
        sent = options
        if keyring is None:
            placed = {"name": name, "namespace": NAMESPACE, **beside_this_process()}
            keyring = ray.remote(Keyring).options(**placed).remote()
        keyring.put.remote(options)
    if keyring is not None:
        ray.kill(keyring)


def _ask(name: str) -> dict[str, str]:
    with suppress(ValueError, RayError):  # there is nothing newer yet, or the job is over
        reply: Any = ray.get_actor(name, NAMESPACE).get.remote()
        return dict(ray.get(reply, timeout=_REPLY_SECONDS))
    return {}
