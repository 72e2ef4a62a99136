"""`s3_keys.py MOTO_ADDRESS FOLDER` passes on the requests of users who have a file in that folder.

The file is named by the access key, and holds the session token that must go with it. Requests are
noted in `FOLDER/log`. It prints its port. It is a process, since Lance may hold the GIL.
"""

import contextlib
import http.client
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Keys:
    """The test's side."""

    def __init__(self, endpoint, folder):
        self.folder = folder
        self.place = {"endpoint": endpoint, "region": "us-east-1", "allow_http": "true"}

    def issue(self, user):
        keys = {
            "aws_access_key_id": f"key-of-{user}",
            "aws_secret_access_key": f"secret/of+{user}",
            "aws_session_token": f"token/of+{user}",
        }
        (self.folder / keys["aws_access_key_id"]).write_text(keys["aws_session_token"])
        return keys

    def revoke(self, user):
        (self.folder / f"key-of-{user}").unlink(missing_ok=True)

    def seen(self):
        """Each (user, client, verdict) that has come."""
        lines = (self.folder / "log").read_text().splitlines()
        return {tuple(line.removeprefix("key-of-").split()) for line in lines}


@contextlib.contextmanager
def gate(upstream, folder):
    command = [sys.executable, __file__, upstream.removeprefix("http://"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield Keys(f"http://127.0.0.1:{int(server.stdout.readline())}", folder)
        finally:
            server.kill()


class _Gate(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = re.search("Credential=([^/]+)", self.headers["Authorization"])[1]
        token, file = self.headers.get("X-Amz-Security-Token", ""), Path(sys.argv[2], key)
        is_valid = file.exists() and file.read_text() == token
        client = "copy" if "X-Amz-Copy-Source" in self.headers else "lance"
        with Path(sys.argv[2], "log").open("a") as log:
            log.write(f"{key} {client} {'passed' if is_valid else 'refused'}\n")
        if is_valid:
            moto = http.client.HTTPConnection(sys.argv[1])
            moto.request(self.command, self.path, body, dict(self.headers))
            reply = moto.getresponse()
            status, headers, content = reply.status, reply.getheaders(), reply.read()
        else:
            content = f"<Error><Code>AccessDenied</Code><Message>{key} {token}</Message></Error>"
            status, headers, content = 403, [("Content-Length", len(content))], content.encode()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as listening:
        print(listening.server_port, flush=True)
        listening.serve_forever()
