"""An HTTP server on loopback that fails every request, as a store or a backend may."""

import http.server
import threading
from collections import Counter

FAILURES = ("busy", "reset", "silent")


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def serve(self):
        server = self.server
        if self.path == "/retried":
            self.answer(200, str(max(server.requests.values(), default=0) >= 3).encode())
            return
        server.requests[self.command, self.path] += 1
        if server.failure == "silent":
            server.closed.wait(30)
        elif server.failure == "busy":
            if not self.headers.get("Expect"):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.answer(503, b'{"error": {"code": 503, "message": "busy"}}')

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *args):
        pass


class FailingServer(http.server.ThreadingHTTPServer):
    """Answers 503, drops the connection or never answers.

    `GET /retried` says whether any request has come three times.
    """

    def __init__(self, failure):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.failure = failure
        self.requests = Counter()
        self.closed = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def store_environment(self):
        """Returns the variables that make this server both S3 and Cloud Storage."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def handle_error(self, request, client_address):
        """A client that has gone is no news."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self.shutdown()
        self.server_close()
