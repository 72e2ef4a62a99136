"""An S3 server on loopback, and a proxy in front of it that is slow or faulty on demand."""

import contextlib
import http.client
import socket
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

import tenacity

LOSE_REPLY, HANG = "lose the reply", "never answer"
_CODES = {403: "AccessDenied", 503: "SlowDown"}


class S3(NamedTuple):
    uri: str
    """An empty prefix, with no trailing slash."""
    storage_options: dict


@contextlib.contextmanager
def moto_server():
    """Yields its endpoint. It has its own process, so that it does not wait for our GIL."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            connect = tenacity.Retrying(
                wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(120), reraise=True
            )
            connect(socket.create_connection, ("127.0.0.1", port)).close()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def new_bucket(endpoint):
    import boto3

    keys = {"aws_access_key_id": "test-key-id", "aws_secret_access_key": "test-secret-key"}
    bucket = f"bucket-{uuid.uuid4().hex[:12]}"
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
    client.create_bucket(Bucket=bucket)
    options = {**keys, "aws_region": "us-east-1", "aws_endpoint": endpoint, "allow_http": "true"}
    return S3(f"s3://{bucket}/tables", options)


class Request(NamedTuple):
    method: str
    path: str
    body: bytes

    @property
    def is_commit(self):
        name = self.path.rpartition("/")[2]
        return self.method == "PUT" and name.endswith(".manifest") and name[0].isdigit()


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may return a status to answer with, LOSE_REPLY or HANG."""

    request_queue_size = 256

    def __init__(self, upstream, delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = urlsplit(upstream).netloc, delay
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.committing = threading.Lock()  # moto's conditional put is not atomic

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, body)
        time.sleep(self.server.delay)
        fault = self.server.fault(request)
        if fault == HANG:
            self.rfile.read()  # until the client gives up
        elif fault in _CODES:
            error = f"<Error><Code>{_CODES[fault]}</Code></Error>".encode()
            return self._reply(fault, [("Content-Length", len(error))], error)
        else:
            with self.server.committing if request.is_commit else contextlib.nullcontext():
                reply = self._forward(request)
            if fault != LOSE_REPLY:
                return self._reply(*reply)
        self.close_connection = True
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _forward(self, request):
        headers = {name: text for name, text in self.headers.items() if name.lower() != "expect"}
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(*request, headers)
            reply = upstream.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
