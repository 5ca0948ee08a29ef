"""The options of mitmproxy that Outgate cannot run with, and those that cannot change once it runs."""

from collections.abc import Collection

from mitmproxy.optmanager import OptManager
from mitmproxy.proxy.mode_specs import ProxyMode, RegularMode

from outgate.base.errors import OutgateError

TRUSTED_CA = "ssl_verify_upstream_trusted_ca"

_PUBLIC_KEY = "it signs with a CA key that is public"
_HANDLING = "the policy says what is decrypted, with `handling: tunnel` or `raw`"
_ROOTS = "Outgate verifies origins, and takes extra roots from outgate_upstream_ca"
_MUST_BE_UNSET = {
    "emudhra": _PUBLIC_KEY,
    "emudhra_old": _PUBLIC_KEY,
    "ignore_hosts": _HANDLING,
    "allow_hosts": _HANDLING,
    "tcp_hosts": _HANDLING,
    "udp_hosts": "Outgate carries no UDP",
    "ssl_insecure": _ROOTS,
    TRUSTED_CA: _ROOTS,
    "ssl_verify_upstream_trusted_confdir": _ROOTS,
    "client_certs": "no origin would see them; a client can show its own through `handling: tunnel`",
    "connect_addr": "Outgate makes the connections, and would not use it",
    "upstream_auth": "a parent proxy and its password go under `parent_proxy` in Outgate's config",
}
_MUST_BE_ON = {
    "validate_inbound_headers": "mitmproxy and Outgate could then read one message in two ways",
    "server": "Outgate needs mitmproxy's listener",
}
# The guard learns the listeners once, and clients are told of the CA once.
_FIXED = ("confdir", "mode", "listen_host", "listen_port", "web_host", "web_port", TRUSTED_CA)


def refuse_unsafe(options: OptManager, names: Collection[str]) -> None:
    """Check those of the named options that exist."""
    for name in sorted(name for name in names if name in options):
        value = getattr(options, name)
        if name in _MUST_BE_UNSET and value:
            raise OutgateError(f"Leave the option {name} unset: {_MUST_BE_UNSET[name]}.")
        if name in _MUST_BE_ON and not value:
            raise OutgateError(f"Leave the option {name} on: {_MUST_BE_ON[name]}.")
        if name == "proxyauth" and (value or "").startswith("ldap"):
            raise OutgateError(
                "Leave the option proxyauth without LDAP: mitmproxy would send what clients give it "
                "to that server, unjudged; give each client a session."
            )
        if name == "mode" and not (value and all(map(_is_regular, value))):
            raise OutgateError(
                "Leave the option mode at `regular`: Outgate's addon is an HTTP proxy only; "
                "use `outgate serve` for SOCKS5 and DNS, and the config's `parent_proxy` to chain."
            )


def fixed_values(options: OptManager) -> dict[str, object]:
    names = options.keys()  # type: ignore[no-untyped-call]
    return {name: getattr(options, name) for name in names if name in _FIXED or name.startswith("outgate_")}


def refuse_changes(options: OptManager, names: Collection[str], fixed: dict[str, object]) -> None:
    for name in sorted(fixed):
        if getattr(options, name) != fixed[name]:
            raise OutgateError(f"The option {name} cannot change while Outgate runs; restart mitmproxy.")
    refuse_unsafe(options, set(names) - set(fixed))


def _is_regular(spec: str) -> bool:
    try:
        return isinstance(ProxyMode.parse(spec), RegularMode)
    except ValueError:
        return False
