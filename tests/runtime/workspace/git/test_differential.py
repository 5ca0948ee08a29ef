"""Random sequences of everyday git commands give the same in a cell as on the host.

TEST_GIT_SEEDS=0:50 tries more seeds, and TEST_GIT_MODE=copy another workspace mode.
"""

import os
import random
import re

import pytest

from tests.lab.cells import Runtime
from tests.runtime.workspace.twins import PROTECTED, REPOSITORY, STATE, Twins

SEEDS = range(*map(int, os.environ.get("TEST_GIT_SEEDS", "0:2").split(":")))
FLAGS = [f"--workspace-mode={mode}" for mode in os.environ.get("TEST_GIT_MODE", "").split()]
STEPS = 50
CHOICES = {
    "file": ("a", "b", "src/c", "src/deep/d", "docs/e", "lib/c", "new", "src/new", "out.log"),
    "directory": ("src", "docs", "lib", "src/deep"),
    "target": ("lib", "moved", "docs/sub", "src"),
    "branch": ("main", "other", "third", "topic"),
    "name": ("topic", "fix/it", "renamed"),
    "protected": PROTECTED,
}
COMMANDS = {  # with their weights
    "mkdir -p $(dirname {file}); echo {number} >> {file}": 8,
    "sed -i '2s/$/ {number}/' {file}": 3,
    "rm {file}": 1,
    "rm -r {directory}": 1,
    "chmod +x {file}": 1,
    "ln -sf a link": 1,
    "git add -A": 3,
    "git add {file}": 1,
    "git commit -m {number}": 2,
    "git commit -am {number}": 5,
    "git add -A && git commit -m {number}": 4,
    "git commit --amend --no-edit": 1,
    "git checkout {branch}": 6,
    "git checkout -f {branch}": 3,
    "git checkout --detach": 1,
    "git switch -c {name}": 2,
    "git checkout {branch} -- {protected}": 2,
    "git restore {file}": 1,
    "git restore --staged .": 1,
    "git merge --no-edit {branch}": 3,
    "git merge --no-edit {branch} || git merge --abort": 2,
    "git rebase {branch} || git rebase --abort": 3,
    "git pull --rebase --autostash . {branch} || git rebase --skip": 1,
    "git cherry-pick {branch} || git cherry-pick --abort": 2,
    "git revert --no-edit HEAD": 1,
    "git reset --hard": 2,
    "git reset --hard HEAD~": 1,
    "git reset HEAD~": 1,
    "git stash": 1,
    "git stash -u": 3,
    "git stash pop": 3,
    "git clean -fd": 2,
    "git clean -fdx": 1,
    "git mv {directory} {target}": 4,
    "git mv {file} {target}": 1,
    "git rm -rf {directory}": 1,
    "git rm -f {protected}": 1,
    "git branch -m {name}": 1,
    "git branch -D {branch}": 1,
    "git branch -u {branch}": 1,
    "git remote add origin https://git.example.com/{number}.git": 1,
    "git tag -am {number} v{number}": 1,
    "git sparse-checkout set src": 1,
    "git sparse-checkout disable": 2,
    "git pack-refs --all": 1,
    "git gc -q": 1,
}


def sequence(seed, choices=CHOICES, commands=COMMANDS):
    generator = random.Random(seed)
    for number, command in enumerate(generator.choices(list(commands), list(commands.values()), k=STEPS)):
        yield command.format(number=number, **{key: generator.choice(each) for key, each in choices.items()})


@pytest.mark.needs("git")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("runtime", ["gvisor", "namespace", "namespace-user"], indirect=True)
def test_a_random_sequence(cell, runtime, seed):
    twins, steps = Twins(cell, runtime, REPOSITORY), list(sequence(seed))
    first = twins.compare(steps[: STEPS // 2], *FLAGS)
    second = twins.compare(steps[STEPS // 2 :], *FLAGS)  # this cell starts from what the first one left
    assert (first.statuses + second.statuses).count("0") > STEPS // 4


@pytest.mark.needs("git")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_sequence_in_a_subdirectory(cell, seed):
    """The commands edit only the subdirectory, but check out and merge branches that differ outside it."""
    inside = {
        "file": ("c", "deep/d", "new", "lib/d"),
        "directory": ("deep", "lib"),
        "target": ("lib", "moved"),
    }
    # On the host, these leave uncommitted changes outside the subdirectory, which a cell does not see.
    left_out = "protected|sparse|reset HEAD~|git merge --no-edit {branch}$|--skip"
    commands = {text: weight for text, weight in COMMANDS.items() if not re.search(left_out, text)}
    twins = Twins(cell, Runtime("namespace"), REPOSITORY, workspace="src")
    recorded = "git for-each-ref; git rev-parse HEAD; git ls-files --stage :/; git status --porcelain ."
    steps = list(sequence(seed, CHOICES | inside, commands))
    twins.compare(steps, *FLAGS, seen=f"{recorded}; git status --porcelain", afterwards=f"cd ..\n{STATE}")
