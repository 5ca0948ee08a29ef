"""The `ca` section: the files of a CA that the operator gives. They are read by the gateway, not here."""

from dataclasses import dataclass
from pathlib import Path

from outgate.base.yaml import Node
from outgate.config import values


@dataclass(frozen=True)
class CaFiles:
    certificate: Path
    key: Path
    also_trust: tuple[Path, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.certificate, self.key, *self.also_trust


def read_ca(node: Node) -> CaFiles:
    fields = node.fields("`ca`", ("certificate", "key", "also_trust"))
    if missing := [name for name in ("certificate", "key") if name not in fields]:
        raise node.error(f"`ca` has no `{missing[0]}`; give it `certificate` and `key`, two PEM files")
    return CaFiles(
        values.path(fields["certificate"], "`certificate`"),
        values.path(fields["key"], "`key`"),
        values.paths(fields["also_trust"], "`also_trust`") if "also_trust" in fields else (),
    )
