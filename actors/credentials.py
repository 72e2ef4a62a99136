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
from raylance.storage.credentials import CredentialProvider, Fetch, Options, renewal_channel

_POLL_SECONDS = 0.2
_REPLY_SECONDS = 30


class CredentialStore:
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
    fetches: dict[CredentialProvider, Fetch] = {}

    def send(provider: CredentialProvider) -> Fetch:
        if provider not in fetches:
            name = f"keyring-{uuid.uuid4().hex}"
            fetches[provider] = partial(_ask, name)
            work = partial(_publish, provider, provider.current(), name, done)
            threads.append(threading.Thread(target=work, daemon=True))
            threads[-1].start()
        return fetches[provider]

    token = renewal_channel.set(send)
    try:
        yield
    finally:
        renewal_channel.reset(token)
        done.set()
        for thread in threads:
            thread.join()


def _publish(provider: CredentialProvider, sent: Options, name: str, done: threading.Event) -> None:
    store: Any = None
    while not done.wait(_POLL_SECONDS):
        if (options := provider.current()) == sent:
            continue
        sent = options
        if store is None:
            placed = {"name": name, "namespace": NAMESPACE, **beside_this_process()}
            store = ray.remote(CredentialStore).options(**placed).remote()
        store.put.remote(options)
    if store is not None:
        ray.kill(store)


def _ask(name: str) -> dict[str, str]:
    with suppress(ValueError, RayError):  # there is nothing newer yet, or the job is over
        reply: Any = ray.get_actor(name, NAMESPACE).get.remote()
        return dict(ray.get(reply, timeout=_REPLY_SECONDS))
    return {}
