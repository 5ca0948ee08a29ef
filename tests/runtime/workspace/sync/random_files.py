"""Makes the same random file operations in a workspace and in a plain directory, and compares the two.

It runs in a cell: `random_files.py SEED STEPS PLAIN`. It prints the final state, or fails at a difference.
"""

import json
import os
import random
import shutil
import sys
import time

NAMES = "abc"
PAUSES = (0,) * 12 + (0.02, 0.08, 0.09, 0.1, 0.11, 0.12)  # around the time in which a path settles


def state(top):
    found = {}
    for name in os.listdir(top):
        path = os.path.join(top, name)
        if os.path.islink(path):
            found[name] = ["link", os.readlink(path)]
        elif os.path.isdir(path):
            found[name] = state(path)
        else:
            with open(path) as file:
                found[name] = [file.read(), os.stat(path).st_mode & 0o777]
    return found


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


OPERATIONS = {
    "write": lambda path, other, text: write(path, "w", text),
    "append": lambda path, other, text: write(path, "a", text),
    "mkdir": lambda path, other, text: os.makedirs(path),
    "link": lambda path, other, text: os.symlink(f"/missing/{text}", path),
    "chmod": lambda path, other, text: os.chmod(path, 0o755 if len(text) % 2 else 0o700),
    "rename": lambda path, other, text: os.rename(path, other),
    "remove": lambda path, other, text: remove(path),
}
WEIGHTS = (4, 1, 3, 1, 1, 3, 4)


def attempt(operation, top, path, other, text):
    try:
        OPERATIONS[operation](f"{top}/{path}", f"{top}/{other}", text)
    except OSError:
        return False
    return True


def main(seed, steps, plain):
    chance, done = random.Random(seed), []
    shutil.copytree(seed, plain)
    while len(done) < steps:
        (operation,) = chance.choices(list(OPERATIONS), WEIGHTS)
        path, other = ("/".join(chance.choices(NAMES, k=chance.choice((1, 1, 2, 2, 3)))) for _ in "12")
        step = (path, other, str(chance.randrange(200)))
        if not attempt(operation, plain, *step):
            continue
        done.append((operation, *step))
        assert attempt(operation, seed, *step), (seed, done[-8:])
        for pause in (0, chance.choice(PAUSES)):
            time.sleep(pause)
            assert (seen := state(seed)) == state(plain), (seed, done[-8:], seen, state(plain))
    print(json.dumps([seed, state(plain)]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
