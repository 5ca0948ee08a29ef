"""Small programs, laid out as real installers lay them out."""

import json
import os


def write(path, text, mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def package(modules, name, script="", needs=()):
    """Returns its script."""
    write(modules / name / "package.json", json.dumps({"dependencies": dict.fromkeys(needs, "*")}), 0o644)
    return write(modules / name / "index.js", script)
