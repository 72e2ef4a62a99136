"""Google's key files, which travel to the processes that lack them.

Lance takes a service account's key as text too, but then fails wherever a variable names a file.
A user's login it takes only as a file.
"""

import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import IO, Any


class KeyFile(str):
    """The path of a key in this process. It is pickled as the key itself."""

    contents: bytes
    copy: IO[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _key_file, (self.contents,)


def read_key_file(path: str) -> str:
    """Return the file as a `KeyFile`, or its path if it holds no key that works on other nodes.

    That is so for a workload's identity, which names a token of this machine.
    """
    try:
        is_pasted = path.lstrip().startswith("{")  # as a secret of a scheduler often is
        contents = path.encode() if is_pasted else Path(path).read_bytes()
        fields = json.loads(contents)
    except (OSError, ValueError):  # Lance will say why, if it needs the file
        return path
    has_key = isinstance(fields, dict) and fields.keys() & {"private_key", "refresh_token"}
    # Ray's clusters run on Linux. Elsewhere, all of its processes see the same files.
    return _key_file(contents) if has_key and sys.platform == "linux" else path


@cache
def _key_file(contents: bytes) -> KeyFile:
    # It has no name, so a killed worker leaves nothing behind.
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    copy.write(contents)
    copy.flush()
    file = KeyFile(f"/proc/self/fd/{copy.fileno()}")
    file.contents, file.copy = contents, copy
    return file
