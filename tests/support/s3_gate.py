"""`s3_gate.py MOTO_ADDRESS METHOD...` passes those methods on, and refuses others as S3 does.

It prints its port. It is a process because some of Lance's reads hold the GIL.
"""

import http.client
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Gate(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command in sys.argv[2:]:
            moto = http.client.HTTPConnection(sys.argv[1])
            moto.request(self.command, self.path, body, dict(self.headers))
            reply = moto.getresponse()
            status, headers, content = reply.status, reply.getheaders(), reply.read()
        else:
            # S3's refusal of a bad token quotes it.
            token = f"<Token-0>{self.headers['X-Amz-Security-Token']}</Token-0>"
            content = f"<Error><Code>AccessDenied</Code>{token}</Error>".encode()
            status, headers = 403, [("Content-Length", len(content))]
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
