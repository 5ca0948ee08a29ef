"""Makes git fail in a directory shared live, where it would otherwise commit a stale protected file.

A checkout cannot replace a file that is a mount point, and yet git exits with status 0. The next
`git commit -a` would then revert that file. So in the cell, each such repository gets hooks that refuse the
commit and then run the repository's own. This prevents mistakes; a cell that removes the hooks gains nothing.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from outgate.runtime.files.tree import Tree
from outgate.runtime.workspace.git import repositories

_PLACE = Path("/etc/outgate/live")
# `--no-verify` does not skip `prepare-commit-msg`, and the status of `post-checkout` is the checkout's.
_COMPARED = {"prepare-commit-msg": "--cached", "post-checkout": ""}
_PASSED_ON = (
    "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit commit-msg post-commit "
    "pre-rebase post-rewrite post-merge pre-push pre-auto-gc sendemail-validate pre-receive update "
    "post-receive post-update"
)
_RARE = ("reference-transaction", "post-index-change", "push-to-checkout", "proc-receive")  # only if in use
_CHECK = """start={start}
for path in {paths}; do
    git --literal-pathspecs diff --quiet "$start" HEAD -- "$path" 2>/dev/null
    test $? = 1 || continue
    git --literal-pathspecs diff --quiet {what} HEAD -- "$path" && continue
    echo "outgate: $path is read-only with --workspace-mode live, so it is not the version that" \\
        "was checked out; go back to the earlier commit, or use another mode." >&2
    exit 1
done
"""
_CHECK_UNSEEN = """for path in {paths}; do
    git --literal-pathspecs diff --quiet --cached -- "$path" && continue
    echo "outgate: $path is hidden or masked, so this commit would not have its real content;" \\
        "leave it out, or use another mode than --workspace-mode live." >&2
    exit 1
done
"""
_PASS_ON = """hook=$(GIT_CONFIG_COUNT=0 git rev-parse --git-path hooks)/${0##*/}
test ! -x "$hook" || exec "$hook" "$@"
"""


def add_hooks(
    tree: Tree, work_trees: Collection[Path], fixed: Collection[Path], unseen: Mapping[Path, list[str]]
) -> dict[str, str]:
    """Guard the paths in `fixed`, which git cannot replace, and each work tree's hidden and masked ones.

    Returns the variables that enable the hooks.
    """
    guarded: dict[Path, list[str]] = {
        top: [] for top in unseen if top in work_trees and (repositories.directory_of(top) / "HEAD").exists()
    }
    for path in sorted(fixed):
        top = next((each for each in path.parents if each in work_trees), None)
        if (
            top
            and ".git" not in path.relative_to(top).parts
            and (repositories.directory_of(top) / "HEAD").exists()
        ):
            guarded.setdefault(top, []).append(str(path.relative_to(top)))
    variables = {}
    for number, (top, paths) in enumerate(guarded.items()):
        directory, place = repositories.directory_of(top), _PLACE / str(number)
        _write_hooks(tree, place, top, paths, unseen.get(top, []))
        tree.write(place / "config", f"[core]\n\thooksPath = {place}\n".encode())
        pattern = re.sub(r"[\\*?\[]", r"\\\g<0>", str(directory))
        variables[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{pattern}.path"
        variables[f"GIT_CONFIG_VALUE_{number}"] = str(place / "config")
    return {**variables, "GIT_CONFIG_COUNT": str(len(guarded))} if guarded else {}


def _write_hooks(tree: Tree, place: Path, top: Path, paths: list[str], unseen: list[str]) -> None:
    directory = repositories.directory_of(top)
    common = repositories.common_directory(directory)
    own = [common / "hooks", *(top / each for each in repositories.with_includes([common / "config"])[1])]
    rare = [name for name in _RARE if any((each / name).exists() for each in own)]
    start = repositories.read_head(directory) or "$(git hash-object -t tree /dev/null)"
    for name in (*_COMPARED, *_PASSED_ON.split(), *rare):
        check = (
            _CHECK.format(start=start, paths=shlex.join(paths), what=_COMPARED[name])
            if name in _COMPARED
            else ""
        )
        if name == "prepare-commit-msg":
            check += _CHECK_UNSEEN.format(paths=shlex.join(unseen))
        tree.write(place / name, f"#!/bin/sh\n{check}{_PASS_ON}".encode(errors="surrogateescape"))
        tree.at(place / name).chmod(0o755)
