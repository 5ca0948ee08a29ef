"""The origin: one nginx process in the world, with a small page and a large one. It is not measured."""

import contextlib
import resource
from dataclasses import dataclass

from bench import processes
from bench.model import Requirement
from tests.lab import addresses


@dataclass(frozen=True)
class Page:
    path: str
    size: int


NGINX = Requirement("nginx", "install Debian's nginx-light", "-v")
SMALL, LARGE = Page("/small", 512), Page("/large", 16 << 20)

_CONFIGURATION = """\
daemon off;
master_process off;
user root root;
pid {home}/pid;
events {{ worker_connections {descriptors}; }}
http {{
    access_log off;
    client_body_temp_path {home}/temp;
    proxy_temp_path {home}/temp;
    fastcgi_temp_path {home}/temp;
    scgi_temp_path {home}/temp;
    uwsgi_temp_path {home}/temp;
    root {home}/pages;
    keepalive_requests 100000000;
    keepalive_timeout 1h;
    ssl_protocols TLSv1.3;
    server {{ listen {address}:443 ssl default_server backlog=4096; ssl_reject_handshake on; }}
    {servers}
}}
"""
_SERVER = "server {{ listen {0}:443 ssl; server_name {1}; ssl_certificate {2}; ssl_certificate_key {2}; }}"


@contextlib.contextmanager
def serving(stage, names):
    home = stage.new_directory()
    (home / "pages").mkdir()
    for page in (SMALL, LARGE):
        (home / f"pages{page.path}").write_bytes(b"x" * page.size)
    configuration = _CONFIGURATION.format(
        home=home,
        descriptors=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        address=addresses.ORIGIN,
        servers="\n".join(_SERVER.format(addresses.ORIGIN, name, stage.ca.issue(name)) for name in names),
    )
    (home / "nginx.conf").write_text(configuration)
    argv = [NGINX.path, "-p", home, "-c", home / "nginx.conf"]
    with processes.running(argv, home, [443], stage.world.start):
        yield
