"""`outgate policy schema` prints the policy file's JSON Schema."""

import json

from outgate.cli.options import JsonOption

EXAMPLE = "Example: outgate policy schema > policy.schema.json"


def command(as_json: JsonOption = False) -> None:
    """Print the JSON Schema of the policy file, for editors. The output is JSON with or without --json."""
    from outgate.authoring.schema import policy_schema

    print(json.dumps(policy_schema(), indent=2))
