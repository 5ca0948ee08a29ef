"""Servers on loopback that give credentials: a real Vault, and token services that verify their callers."""

import base64
import contextlib
import datetime
import http.server
import json
import os
import secrets
import ssl
import subprocess
import threading
import time
from urllib.parse import parse_qsl, unquote_plus

import httpx
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.world import find_program


class Vault:
    """A dev server over TLS. It has KV version 2 at `secret` and version 1 at `old`."""

    def __init__(self, directory):
        self.token, self.ca = secrets.token_hex(16), directory / "vault-ca.pem"
        self.url = "https://127.0.0.82:8200"  # each test process has a loopback of its own
        log = directory / "vault.log"
        flags = [
            "-dev-tls",
            f"-dev-tls-cert-dir={directory}",
            "-dev-tls-san=127.0.0.82",
            "-dev-no-store-token",
        ]
        flags += [f"-dev-root-token-id={self.token}", "-dev-listen-address=127.0.0.82:8200"]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [find_program("vault"), "server", *flags],
                env={"HOME": str(directory), "PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            wait_for(lambda: "Root Token" in log.read_text(), log.read_text, 3 * DEADLINE)
            self.write("sys/mounts/old", {"type": "kv", "options": {"version": "1"}})
        except BaseException:
            self.close()
            raise

    def write(self, path, content):
        """Write a secret, retrying because a new mount refuses writes for a moment."""
        options = {
            "verify": ssl.create_default_context(cafile=self.ca),
            "trust_env": False,
            "timeout": DEADLINE,
        }
        options |= {"headers": {"X-Vault-Token": self.token}, "json": content}
        wait_for(lambda: httpx.post(f"{self.url}/v1/{path}", **options).is_success, f"Vault to take {path}")

    def close(self):
        self._process.kill()
        self._process.wait()


class Service:
    """Answers with `answer(request) -> (status, JSON, headers)`, over TLS. It records `.requests`."""

    def __init__(self, ca, answer=None, name="127.0.0.1"):
        self.requests, self.minted = [], []
        answer, requests = answer or self.answer, self.requests

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(self)
                status, content, headers = answer(self)
                body = json.dumps(content).encode()
                self.send_response(status)
                for field in {"Content-Length": len(body), **headers}.items():
                    self.send_header(*field)
                self.end_headers()
                with contextlib.suppress(OSError):
                    self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket = ca.server_context(name).wrap_socket(self._server.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def mint(self):
        self.minted.append(secrets.token_urlsafe(24))
        return self.minted[-1]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class OAuthService(Service):
    client, secret = "agent:1", "p@ss+w/rd &=%41 é"
    scopes = frozenset({"read", "write"})
    down = False

    def answer(self, request):
        form = self.form = dict(parse_qsl(request.body.decode()))
        given = form.get("client_id"), form.get("client_secret")
        if basic := request.headers.get("Authorization", "").removeprefix("Basic "):
            given = tuple(map(unquote_plus, base64.b64decode(basic).decode().split(":", 1)))
        if self.down or request.headers["Content-Type"] != "application/x-www-form-urlencoded":
            return 500, {}, {}
        if given != (self.client, self.secret):
            return 401, {"error": "invalid_client", "error_description": f"got {given}"}, {}
        if form["grant_type"] != "client_credentials" or not self.scopes >= set(
            form.get("scope", "").split()
        ):
            return 400, {"error": "invalid_scope"}, {}
        return 200, {"access_token": self.mint(), "token_type": "Bearer", "expires_in": 3600}, {}


class GitHubService(Service):
    """Plays GitHub for App 42, which is installed as 7 on the repositories `api` and `web`."""

    def __init__(self, ca):
        self._key = rsa.generate_private_key(65537, 2048)
        self.pem = pem_of(self._key)
        super().__init__(ca)

    def answer(self, request):
        if not self._is_app(request.headers["Authorization"].removeprefix("Bearer ")):
            return 401, {"message": "Bad credentials"}, {}
        if (request.command, request.path) != ("POST", "/app/installations/7/access_tokens"):
            return 404, {}, {}
        if not {"api", "web"} >= set(json.loads(request.body).get("repositories", ())):
            return 422, {}, {}
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        return 201, {"token": self.mint(), "expires_at": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}, {}

    def _is_app(self, jwt):
        head, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in jwt.split("."))
        try:
            signed = jwt.rpartition(".")[0].encode()
            self._key.public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            return False
        claims, now = json.loads(claims), time.time()
        timely = claims["iat"] <= now < claims["exp"] <= now + 600
        return "=" not in jwt and json.loads(head)["alg"] == "RS256" and claims["iss"] == 42 and timely


def pem_of(key):
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()
