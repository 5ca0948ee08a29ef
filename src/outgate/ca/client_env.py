"""The settings that point unmodified tools, and Playwright's Chromium, at a gateway and its CA.

Most CA variables replace a tool's roots, and tunnelled hosts show their real certificates, so the bundles
hold the system's roots as well as the gateway's. Two processes may see different system roots, so each set of
roots has its own directory, and neither process changes what the other's clients trust.
"""

import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from outgate.base import nss
from outgate.base.ca_variables import BUNDLE_VARIABLES
from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir, write_atomically
from outgate.ca import trust
from outgate.ca.leaf import Authority
from outgate.ca.root import CERTIFICATE_FILE

_EXTERNAL_FILE = "given-ca.pem"
_BUNDLE_FILE = "ca-bundle.pem"
_JAVA_STORE_FILE = "ca-bundle.p12"
_PROXY_VARIABLES = (
    "HTTP_PROXY",
    "http_proxy",
    "HTTPS_PROXY",
    "https_proxy",
    "ALL_PROXY",
    "all_proxy",
    "npm_config_proxy",
    "npm_config_https_proxy",
)
_NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy", "npm_config_noproxy")


def client_environment(state: StateDir, proxy_url: str, own: Sequence[bytes] = ()) -> dict[str, str]:
    """Return the variables for a client of `proxy_url`, and write the files that they name.

    The CA is created if there is none yet.
    """
    host, port = _proxy_address(proxy_url)
    bundle, java_store = trust_files(state, own)
    # The JVM prints these options at every start, so the URL's credentials stay out of them.
    java_properties = {
        "http.proxyHost": host,
        "http.proxyPort": port,
        "https.proxyHost": host,
        "https.proxyPort": port,
        "http.nonProxyHosts": "localhost|127.0.0.1|[::1]",
        "javax.net.ssl.trustStore": java_store,
        "javax.net.ssl.trustStoreType": "PKCS12",
    }
    return {
        **dict.fromkeys(_PROXY_VARIABLES, proxy_url),
        **dict.fromkeys(_NO_PROXY_VARIABLES, "localhost,127.0.0.1,::1"),
        **dict.fromkeys(BUNDLE_VARIABLES, str(bundle)),
        "NODE_USE_ENV_PROXY": "1",
        "JAVA_TOOL_OPTIONS": " ".join(_java_option(*each) for each in java_properties.items()),
    }


def local_proxy_url(listener: Endpoint) -> str:
    """Return the URL at which a client on this host reaches a listener."""
    if listener.address.is_unspecified:
        return f"http://{'127.0.0.1' if listener.address.version == 4 else '[::1]'}:{listener.port}"
    return f"http://{listener}"


def keep_java_options(ours: str, existing: str) -> str:
    """Return `ours`, preceded by the user's own options (such as -Xmx) that it does not replace."""
    replaced = tuple(option.partition("=")[0] + "=" for option in shlex.split(ours))
    words = shlex.shlex(existing, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # split as the JVM does
    try:
        kept = [shlex.quote(option) for option in words if not option.startswith(replaced)]
    except ValueError:  # an unmatched quote, with which no JVM would start
        kept = []
    return " ".join([*kept, ours])


def _java_option(name: str, value: object) -> str:
    # The JVM splits the variable at spaces, and takes both kinds of quote as a shell does.
    option = f"-D{name}={value}"
    return shlex.quote(option) if any(each.isspace() or each in "'\"" for each in option) else option


def _proxy_address(proxy_url: str) -> tuple[str, int]:
    error = OutgateError("The proxy's URL must have the form http://HOST:PORT, as in http://127.0.0.1:8080.")
    try:
        url = urlsplit(proxy_url)
        host, port = url.hostname, url.port
    except ValueError:
        raise error from None
    clean = proxy_url.isprintable() and " " not in proxy_url
    bare = url.path in ("", "/") and not url.query and not url.fragment
    if not (clean and bare and url.scheme in ("http", "https") and host and port):
        raise error
    return host, port


def publish_external(state: StateDir, own: Sequence[bytes] | None) -> None:
    """Store an external CA's trust set for commands that read no config. None removes it."""
    path = state.path / _EXTERNAL_FILE
    try:
        if own is None:
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, trust.to_pem(own), 0o644)
    except OSError as error:
        raise OutgateError(f"{path} cannot be written ({error.strerror}); fix that.") from error


def ca_file(state: StateDir) -> Path:
    """Return the file of certificates that clients of the last `serve` in this directory must trust."""
    return (
        external if os.path.exists(external := state.path / _EXTERNAL_FILE) else state.path / CERTIFICATE_FILE
    )


def _published(state: StateDir) -> list[bytes]:
    if (path := ca_file(state)).name != _EXTERNAL_FILE:
        return Authority.open(state).root.trusted_der
    with suppress(OSError):
        if own := trust.from_pem(path.read_bytes()):
            return own
    raise OutgateError(f"{path} cannot be read as certificates; send the gateway SIGHUP to write it again.")


def trust_files(state: StateDir, own: Sequence[bytes] = ()) -> tuple[Path, Path]:
    """Return the CA bundle and the Java trust store, writing them if they are missing or were changed.

    `own` is the gateway's trust set, if the caller has it.
    """
    own = own or _published(state)
    system = trust.system_roots()
    content = trust.pem_bundle(system, own)
    directory = state.path / "trust" / hashlib.sha256(content).hexdigest()[:16]
    bundle, java_store = directory / _BUNDLE_FILE, directory / _JAVA_STORE_FILE
    try:
        if not (java_store.exists() and bundle.exists() and bundle.read_bytes() == content):
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(java_store, trust.java_trust_store([*system, *own]), 0o644)
            write_atomically(bundle, content, 0o644)
    except OSError as error:
        raise OutgateError(
            f"The CA bundle cannot be written in {state.path} ({error.strerror}); "
            "fix that, or choose another --state-dir."
        ) from error
    return bundle, java_store


# Playwright's `env` replaces the browser's environment, and a window needs these.
_PASSED = ("PATH", "LANG", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR")


def launch_options(proxy_url: str, bundle: Path) -> dict[str, object]:
    """Return the options with which Playwright launches a Chromium that uses a gateway and trusts its CA.

    `--ignore-certificate-errors-spki-list` is avoided: it accepts any chain that merely includes the CA's
    certificate, so an attacker could impersonate a tunnelled host.
    """
    url = urlsplit(proxy_url)
    proxy = {
        "server": f"{url.scheme}://{url.netloc.rpartition('@')[2]}",
        "bypass": "localhost,127.0.0.1,[::1]",
    }
    if url.username is not None:
        proxy |= {"username": unquote(url.username), "password": unquote(url.password or "")}
    if sys.platform != "linux":  # elsewhere, Chromium uses the system's keychain
        return {"proxy": proxy}
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    if "DISPLAY" in env:
        env.setdefault("XAUTHORITY", os.path.expanduser("~/.Xauthority"))
    return {"proxy": proxy, "env": env | {"HOME": str(_browser_home(bundle))}}


def _browser_home(bundle: Path) -> Path:
    """Return a separate home directory for Chromium, so that the user's own browser never trusts the CA."""
    home = bundle.with_name("browser-home")
    if not home.is_dir():
        with suppress(OSError), tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            (store := Path(scratch, "home", nss.IN_HOME)).mkdir(parents=True)
            if nss.copy_store(bundle, store):
                Path(scratch, "home").rename(home)  # fails if another process was first
    if not home.is_dir():
        raise OutgateError(
            f"Chromium's trust store cannot be made in {home.parent}; it needs certutil, so run `{nss.FIX}`."
        )
    return home
