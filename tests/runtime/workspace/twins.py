"""Two equal directories, for running one script on the host and in a cell and comparing the results."""

import difflib
import os
import subprocess

from tests.lab.cells import Cells

CONFIG = """
[user]
    name = Some Developer
    email = developer@example.com
[init]
    defaultBranch = main
[protocol "file"]
    allow = always
"""
DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2024-01-02T03:04:05Z")
PROTECTED = (".claude/settings.json", ".vscode/settings.json", ".mcp.json", ".envrc")
# Each protected file has two versions, and the first commit has none, so every outcome is in the history.
REPOSITORY = """
git init -q
mkdir -p src/deep docs .claude .vscode
for file in a b src/c src/deep/d docs/e; do seq 9 | sed "s|^|$file |" > $file; done
git add -A; git commit -qm start
for file in .claude/settings.json .vscode/settings.json .mcp.json; do echo '{"on": "main"}' > $file; done
echo '*.log' > .gitignore
git add -A; git commit -qm first
git checkout -qb other
for file in .claude/settings.json .mcp.json; do echo '{"on": "other"}' > $file; done
echo 'export ON=other' > .envrc; echo other >> b
git add -A; git commit -qm other
git checkout -qb third main
echo '{"on": "third"}' > .vscode/settings.json; git rm -qr docs; echo third >> src/c
git commit -qam third
git checkout -q main
sed -i 1d a; git commit -qam second
"""
STATE = """
echo refs; git symbolic-ref -q HEAD; git rev-parse HEAD; git for-each-ref; git stash list --format=%H
echo index; git ls-files --stage -t
echo status; git status --porcelain --branch --ignored
echo config; git config --local --list | sort
echo tree; find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort
find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r sha1sum
git fsck --no-dangling --no-progress 2>&1
"""


class Twins:
    def __init__(self, cell, runtime, setup, *, workspace=".", home=None):
        """`setup` is a script that fills each directory, and `home` has the files of the user's home."""
        self._cell, self._as_user = cell, runtime.as_user
        self.home = cell.directory({".gitconfig": CONFIG, **(home or {})})
        self.env = {"HOME": str(self.home), **DATES}
        self.tops = (cell.directory(), cell.directory())
        for top in self.tops:
            self.on_host(f"set -e\n{setup}", top, check=True)
        self.reference, self.workspace = (top / workspace for top in self.tops)

    def on_host(self, script, directory, *, check=False):
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=directory,
            env={"PATH": os.environ["PATH"], "LANG": "C.UTF-8", **self.env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            umask=0o022,
            check=False,
            **(Cells.as_ordinary_user() if self._as_user else {}),
        )
        assert not (check and done.returncode), done.stderr
        return self._unplaced(done.stdout)

    def in_cell(self, script, *flags):
        flags = ["--workspace", self.workspace, *flags]
        done = self._cell("bash", "-c", script, flags=flags, env=self.env, umask=0o022, timeout=300)
        done.stdout = self._unplaced(done.stdout)
        return done

    def compare(self, steps, *flags, seen=STATE, afterwards=STATE):
        """Assert that each step's status and the final state are equal, in the cell and on the host later."""
        script = "".join(f"{{ {step}\n}} >&2; echo {number} $?\n" for number, step in enumerate(steps))
        script += f"{seen}\ntrue"
        expected = self.on_host(script, self.reference)
        done = self.in_cell(script, *flags)
        story = "\n".join([*(f"{number}: {step}" for number, step in enumerate(steps)), done.stderr[-5000:]])
        assert done.returncode == 0, story
        _assert_equal(expected, done.stdout, "the cell", story)
        later = (self.on_host(afterwards, each) for each in (self.reference, self.workspace))
        _assert_equal(*later, "the host after the cell", story)
        done.statuses = [line.split()[1] for line in expected.splitlines()[: len(steps)]]
        return done

    def _unplaced(self, text):
        return text.replace(str(self.tops[0]), "TOP").replace(str(self.tops[1]), "TOP")


def _assert_equal(expected, found, where, story):
    lines = difflib.unified_diff(
        expected.splitlines(), found.splitlines(), "the host", where, lineterm="", n=0
    )
    assert expected == found, "\n".join([story, *lines])
