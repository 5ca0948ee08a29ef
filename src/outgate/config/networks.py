"""The `parent_proxy` and `listen_tls` sections. No error quotes a parent's URL, as it may hold a password."""

from dataclasses import replace

from outgate.base.yaml import Node, shown
from outgate.config import values
from outgate.policy.hosts import InvalidHost, IPNetwork, authority, parse_authority, parse_host, parse_network
from outgate.proxy.listener.tls import TlsListener
from outgate.proxy.parent.settings import ParentSettings, Scheme

_PORTS = {Scheme.HTTP: 80, Scheme.HTTPS: 443, Scheme.SOCKS5: 1080}
_EXAMPLE = "write one like http://proxy.example.com:3128"
_LONGEST_SOCKS_FIELD = 255


def read_parent_proxy(node: Node) -> ParentSettings:
    if not isinstance(node.value, dict):
        return _url(node)
    fields = node.fields(
        "`parent_proxy`", ("url", "user", "password", "send_names", "forward_http", "except")
    )
    if "url" not in fields:
        raise node.error(f"`parent_proxy` has no `url`; {_EXAMPLE}")
    parent = _url(fields["url"])
    send_names = "send_names" in fields and fields["send_names"].flag("`send_names`")
    forward = send_names and parent.scheme is not Scheme.SOCKS5
    if "forward_http" in fields:
        forward = fields["forward_http"].flag("`forward_http`")
        if forward and parent.scheme is Scheme.SOCKS5:
            raise fields["forward_http"].error("a SOCKS5 proxy takes no URLs; remove `forward_http`")
    entries = [_exception(entry) for entry in fields["except"].items()] if "except" in fields else []
    return replace(
        _with_credentials(parent, node, fields),
        send_names=send_names,
        forward_http=forward,
        except_names=tuple(entry for entry in entries if isinstance(entry, str)),
        except_networks=tuple(entry for entry in entries if not isinstance(entry, str)),
    )


def read_listen_tls(node: Node) -> TlsListener:
    needed = ("listen", "certificate", "key")
    fields = node.fields("`listen_tls`", (*needed, "advertise"))
    if missing := [key for key in needed if key not in fields]:
        raise node.error(f"`listen_tls` has no `{missing[0]}`; give it `listen`, `certificate` and `key`")
    return TlsListener(
        values.endpoint(fields["listen"], "`listen`"),
        values.path(fields["certificate"], "`certificate`"),
        values.path(fields["key"], "`key`"),
        _advertised(fields["advertise"]) if "advertise" in fields else None,
    )


def _advertised(node: Node) -> str:
    text = node.text("`advertise`")
    try:
        host, port = parse_authority(text.removeprefix("https://").removesuffix("/"), 443)
        if host.address is None or not host.address.is_unspecified:
            return authority(host, port)
    except InvalidHost:
        pass
    raise node.error(f"`advertise` cannot be {shown(text)}; write what clients dial, like gateway.test:8443")


def _url(node: Node) -> ParentSettings:
    start, _, place = node.text("the URL of `parent_proxy`").strip().partition("://")
    if "@" in start + place:
        raise node.error(
            "the URL of `parent_proxy` cannot hold credentials; use `url`, `user` and `password`"
        )
    if start.lower() == "socks5h":
        raise node.error(
            "socks5h:// would send names; write socks5://, and `send_names: true` if you mean it"
        )
    try:
        scheme = Scheme(start.lower())
    except ValueError:
        raise node.error(f"`parent_proxy` needs an http://, https:// or socks5:// URL; {_EXAMPLE}") from None
    try:
        return ParentSettings(scheme, *parse_authority(place.removesuffix("/"), _PORTS[scheme]))
    except InvalidHost:
        raise node.error(f"the URL of `parent_proxy` is not just a host and a port; {_EXAMPLE}") from None


def _with_credentials(parent: ParentSettings, node: Node, fields: dict[str, Node]) -> ParentSettings:
    if ("user" in fields) != ("password" in fields):
        raise node.error("`parent_proxy` needs both `user` and `password`, or neither; add the other")
    if "user" not in fields:
        return parent
    user, password = fields["user"].text("`user`"), values.secret(fields["password"], "`password`")
    source = fields["password"].fields("`password`", values.SECRET_SOURCES)
    if parent.scheme is not Scheme.SOCKS5 and ":" in user:
        raise fields["user"].error("`user` cannot hold a colon; give the password under `password`")
    if not (user + password).isprintable():
        raise node.error("`user` or `password` holds a line break or a control character; remove it")
    if (
        parent.scheme is Scheme.SOCKS5
        and max(len(user.encode()), len(password.encode())) > _LONGEST_SOCKS_FIELD
    ):
        raise node.error("SOCKS5 takes a `user` and a `password` of 255 bytes at most; use shorter ones")
    file = values.path(source["file"], "`file`") if "file" in source else None
    return replace(parent, user=user, password=password, password_file=file)


def _exception(node: Node) -> str | IPNetwork:
    text = node.text("`except`").strip()
    try:
        if "/" in text:
            return parse_network(text)
        name = text.removeprefix("*.").removeprefix(".")
        host = parse_host(name)
        if host.address is None:
            return host.text if name == text else f".{host.text}"
        if name == text:
            return parse_network(str(host.address))
    except ValueError:
        pass
    raise node.error(
        f"`except` cannot take {shown(text)}; write a name, *.example.com or a range like 10.0.0.0/8"
    )
