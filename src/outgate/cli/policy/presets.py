"""`outgate policy presets` lists and shows the built-in presets."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from outgate.base.errors import OutgateError
from outgate.cli.options import JsonOption

if TYPE_CHECKING:
    from outgate.policy.presets import Preset

EXAMPLE = "Example: outgate policy presets npm"


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this preset in full.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the built-in presets, or show one's rules and tests."""
    import yaml

    from outgate.policy.presets import preset_named, presets

    if name is not None:
        try:
            preset = preset_named(name)
        except OutgateError as error:
            raise OutgateError(f"Cannot show that: {error}.") from None
        if as_json:
            print(json.dumps(yaml.safe_load(preset.text) | _data(preset)))
        else:
            print(f"# Use it as `include: [{_entry(preset)}]`.\n{preset.text}", end="")
    elif as_json:
        print(json.dumps([_data(preset) for preset in presets().values()]))
    else:
        headings = {
            False: "Services, as in `include: [NAME]`:",
            True: "Registries, as in `include: [{preset: NAME, hosts: [HOST]}]`:",
        }
        for registry, heading in headings.items():
            print(heading)
            for preset in presets().values():
                if preset.registry is registry:
                    print(f"  {preset.name:<12} {preset.summary}")


def _entry(preset: "Preset") -> str:
    return f"{{preset: {preset.name}, hosts: [HOST]}}" if preset.registry else preset.name


def _data(preset: "Preset") -> dict[str, object]:
    hosts = [] if preset.registry else sorted({rule.host.text for rule in preset.rules()})
    return {"name": preset.name, "summary": preset.summary, "registry": preset.registry, "hosts": hosts}
