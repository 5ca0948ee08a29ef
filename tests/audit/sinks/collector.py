"""An HTTP sink on loopback that keeps what it is sent, and misbehaves on request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab.waiting import wait_for


def keys(events):
    return {(event["stream"], event["seq"]) for event in events}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/events"
        self.events, self.attempts, self.status, self.retry_after = [], 0, 200, None
        self.answering, self.holding = threading.Event(), threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for(self, events):
        wanted = keys(events)
        wait_for(lambda: wanted <= keys(self.events), lambda: f"{len(wanted - keys(self.events))} events")

    def handle_error(self, *_):
        """Exporters are killed in mid-request."""

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, length = self.server, int(self.headers["content-length"])
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionResetError
        server.attempts += 1
        if not server.answering.is_set():
            server.holding.set()
            server.answering.wait()
        status = 400 if b"poison" in body else server.status
        if status == 200:
            server.events += [json.loads(line) for line in body.splitlines()]
        self.send_response(status)
        self.send_header("content-length", "0")
        if server.retry_after:
            self.send_header("retry-after", server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass
