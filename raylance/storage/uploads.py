"""S3's multipart uploads, whose parts may come from many processes.

A store keeps, and bills, the parts of an open upload until somebody completes or aborts it.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPMessage
from typing import IO
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from raylance.format.faults import fault_of
from raylance.runtime.redact import describe
from raylance.runtime.retry import with_retries
from raylance.storage import s3
from raylance.storage.location import Location

LEAST_PART_BYTES, MOST_PARTS = 5 << 20, 10_000
"""Only the last part may be smaller."""


@dataclass(frozen=True)
class Upload:
    """An open upload. Each request asks for the current credentials, and is safe to repeat."""

    file: Location
    id: str

    @staticmethod
    def start(file: Location) -> "Upload":
        headers = s3.encryption_headers(file.current_options)
        _, reply = _send(file, "POST", {"uploads": ""}, headers, b"")
        return Upload(file, _text_in(reply, "UploadId"))

    def send_part(self, number: int, body: IO[bytes]) -> str:
        """Upload a whole file as a part, counted from 0, and return the part's ETag."""
        headers = {"content-length": str(body.seek(0, os.SEEK_END))}
        body.seek(0)
        return _send(self.file, "PUT", self._part(number), headers, body)[0].get("ETag", "")

    def copy_part(self, number: int, source: Location, span: range) -> str:
        """Have the store make a part of some bytes of another object."""
        headers = s3.copy_headers(source.address)
        headers["x-amz-copy-source-range"] = f"bytes={span.start}-{span.stop - 1}"
        return _text_in(_send(self.file, "PUT", self._part(number), headers)[1], "ETag")

    def _part(self, number: int) -> dict[str, str]:
        return {"partNumber": str(number + 1), "uploadId": self.id}

    def complete(self, etags: Sequence[str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(etags, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        self._end("POST", body)

    def abort(self) -> None:
        self._end("DELETE", None)

    def _end(self, method: str, body: bytes | None) -> None:
        try:
            _send(self.file, method, {"uploadId": self.id}, body=body)
        except s3.RefusedError as error:
            is_over = fault_of(error).code == "NoSuchUpload"  # as after a reply that was lost
            if not is_over or (body and not self.file.exists()):
                raise


def takes_parts(file: Location) -> bool:
    """Whether it lies in an S3 bucket to which we can send requests of our own."""
    return s3.bucket_url(file.current_options, file.address) is not None


def abort_uploads(root: Location, places: Sequence[Location]) -> None:
    """Abort the open uploads, Lance's too, to these files and folders below a root.

    If that fails, they are left to the bucket's lifecycle rules, so that no cleanup is held up.
    """
    paths = {place.path for place in places if place.root == root.root}
    if not paths or not takes_parts(root):
        return
    try:
        for upload in list(_open_uploads(root)):
            names = upload.file.path.split("/")
            if any("/".join(names[: depth + 1]) in paths for depth in range(len(names))):
                with_retries(upload.abort)
    except (OSError, ElementTree.ParseError) as error:
        reason = describe(error, dict(root.current_options))
        logging.getLogger("raylance").info("Open uploads were not aborted: %s", reason)


def _open_uploads(root: Location) -> Iterator[Upload]:
    bucket, prefix = s3.split_address(root.address)
    query = {"uploads": "", "prefix": prefix}
    while True:
        _, reply = with_retries(s3.send, root.current_options, "GET", f"s3://{bucket}", query)
        page = ElementTree.fromstring(reply)
        for listed in page.iterfind("{*}Upload"):
            if (key := listed.findtext("{*}Key", "")).startswith(prefix):
                yield Upload(root / key.removeprefix(prefix), listed.findtext("{*}UploadId", ""))
        markers = {
            "key-marker": page.findtext("{*}NextKeyMarker", ""),
            "upload-id-marker": page.findtext("{*}NextUploadIdMarker", ""),
        }
        if page.findtext("{*}IsTruncated") != "true" or markers.items() <= query.items():
            return
        query |= markers


def _send(
    file: Location,
    method: str,
    query: dict[str, str],
    headers: dict[str, str] | None = None,
    body: bytes | IO[bytes] | None = None,
) -> tuple[HTTPMessage, bytes]:
    return s3.send(file.current_options, method, file.address, query, headers, body)


def _text_in(reply: bytes, tag: str) -> str:
    try:
        text = ElementTree.fromstring(reply).findtext(f"{{*}}{tag}")
    except ElementTree.ParseError:
        text = None
    if not text:
        raise s3.RefusedError(f"The store's reply has no {tag}.")
    return text
