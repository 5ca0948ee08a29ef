"""`--workspace-mode live`: the host's directory itself, protected by mounts."""
