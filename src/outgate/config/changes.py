"""The `changes` section, which bounds how long and how much of cells' changes is kept."""

from outgate.base.units import parse_duration
from outgate.base.yaml import Node, shown
from outgate.config import values
from outgate.runtime.spec import Retention


def read_changes(node: Node) -> Retention:
    retention = Retention()
    given = {} if node.value is None else node.fields("`changes`", Retention._fields)
    if age := given.get("max_age"):
        retention = retention._replace(max_age=_age(age))
    if size := given.get("max_size"):
        retention = retention._replace(max_size=values.size(size, "`max_size`"))
    return retention


def _age(node: Node) -> float:
    try:
        if seconds := parse_duration(node.text("`max_age`")):
            return seconds
    except ValueError:
        pass
    raise node.error(f"`max_age` cannot be {shown(node.text('`max_age`'))}; write a time such as 30d or 12h")
