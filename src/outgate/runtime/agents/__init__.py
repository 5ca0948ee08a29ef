"""Agent profiles. The built-in ones are the YAML files in this directory."""
