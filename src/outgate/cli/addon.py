"""`outgate addon` prints the path of the addon script for stock mitmproxy."""

import json
from pathlib import Path

from outgate.cli.options import JsonOption

EXAMPLE = 'Example: mitmdump -s "$(outgate addon)" --set outgate_policy=policy.yaml --listen-host 127.0.0.1'


def addon(as_json: JsonOption = False) -> None:
    """Print the path of the script that loads Outgate into mitmdump or mitmweb."""
    path = str(Path(__file__).parent.with_name("stock") / "entry" / "outgate_addon.py")
    print(json.dumps({"path": path}) if as_json else path)
