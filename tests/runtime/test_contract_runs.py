"""Contracts through `outgate run`, on each runtime."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.runtime import layouts

FILES = {"readonly_inputs": ["in/a"], "writable_paths": ["out/"], "output_allowlist": ["out/b"]}


@pytest.fixture
def under(cell, runtime):
    def running(script, *flags, **sections):
        contract = json.dumps({"execution_contract": {"filesystem": FILES, **sections}})
        files = {"in/a": "one\n", "in/other": "", "out/b": "old\n", "contract.yaml": contract}
        work = cell.directory(files, runtime=runtime)
        done = cell("sh", "-c", script, flags=["--contract=contract.yaml", *flags], cwd=work, runtime=runtime)
        done.out = {path.name: path.read_text() for path in (work / "out").iterdir()}
        return done

    return running


def test_inputs_go_in_and_only_outputs_come_back(under):
    script = """
        id -u; id -g; find . -type f
        for path in in/a new /usr/new; do (echo x > $path) 2>/dev/null && echo wrote $path; done
        cp in/a out/b; touch out/undeclared
    """
    done = under(script, identity={"uid": 4000, "gid": 4001})
    assert (done.returncode, done.stdout.split()) == (0, ["4000", "4001", "./in/a"]), done.stderr
    assert done.out == {"b": "one\n"}
    assert done.result["outputs"] == [
        {"path": "out/b", "size": 4, "sha256": hashlib.sha256(b"one\n").hexdigest()}
    ]


def test_outputs_come_back_after_a_timeout_on_request(under):
    done = under("exec > out/b; echo report; sleep 100", "--outputs-on-failure", "--timeout=2s")
    assert (done.returncode, done.result["limit"]) == (124, "wall_time"), done.stderr
    assert (done.out, done.result["outputs"][0]["path"]) == ({"b": "report\n"}, "out/b")


@pytest.mark.parametrize("runtime", ["namespace"], indirect=True)
def test_a_contract_can_ask_for_a_failed_commands_outputs_which_are_checked_as_ever(under):
    files = {**FILES, "outputs_on_failure": True}
    done = under("echo report > out/b; exit 3", filesystem=files)
    assert (done.returncode, done.result["failure"], done.out) == (3, "task", {"b": "report\n"})
    done = under("echo too long > out/b; exit 3", filesystem=files, resources={"output_bytes": 4})
    assert (done.returncode, done.result["failure"], done.out) == (3, "task", {"b": "old\n"})
    assert "larger than output_bytes" in done.stderr


def test_a_contract_of_limits_alone_shares_the_workspace_only_on_request(cell):
    work = cell.directory({"c.yaml": "execution_contract: {resources: {wall_time_seconds: 60}}", "a": "one"})
    empty = cell("cat", "a", flags=["--contract=c.yaml"], cwd=work)
    assert (empty.returncode, empty.stdout) == (1, "")
    suggested = empty.stderr.partition("add: ")[2].split()
    shared = cell("cat", "a", flags=["--contract=c.yaml", *suggested], cwd=work)
    assert (shared.returncode, shared.stdout) == (0, "one"), shared.stderr


def test_a_link_does_not_come_back(under):
    done = under("ln -s ../in/a out/b")
    assert done.out == {"b": "old\n"}
    assert "symbolic link" in done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "head -c 700K /dev/zero > /tmp/a && head -c 700K /dev/zero > out/b",
        "for n in $(seq 400); do true > out/$n || exit 1; done",
    ],
    ids=["bytes", "files"],
)
def test_the_disk_is_limited_and_a_failed_run_changes_nothing(under, script):
    done = under(script, resources={"disk_mb": 1})
    assert "No space left" in done.stderr
    assert (done.result["limit"], done.out) == ("disk", {"b": "old\n"})


@pytest.mark.needs(root=True)
@pytest.mark.parametrize(
    ("script", "limit"),
    [("head -c 200M /dev/zero | tail", "memory"), ("for n in $(seq 40); do sleep 60 & done", "processes")],
    ids=["memory", "processes"],
)
def test_a_limit_fires_or_the_cell_does_not_start(under, runtime, script, limit):
    done = under(
        f"echo started; {script}", resources={"memory_mb": 96, "process_limit": 12, "cpu_millis": 1900}
    )
    if runtime.as_user:  # nobody has delegated a cgroup to this user
        assert (done.returncode, done.stdout) == (125, "")
        assert "cannot enforce" in done.stderr
    elif (runtime.name, limit) == ("gvisor", "processes"):  # its own kernel refuses, and tells only the cell
        assert "fork" in done.stderr and done.returncode != 0
    else:
        assert (done.stdout, done.result["limit"]) == ("started\n", limit), done.stderr
        assert done.returncode != 0
    assert not list(Path("/sys/fs/cgroup").rglob(f"outgate-{done.result['run_id']}*"))


@pytest.mark.needs("umoci", "ldd")
def test_an_image_is_the_root(under, cell, runtime):
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))
    layer = {path[1:]: Path(path).read_bytes() for path in ("/bin/sh", *libraries)}
    layer |= {"opt/bin/greet": b"#!/bin/sh\necho $GREETING\n", "closed": 0o500, "closed/file": b""}
    layout = cell.directory(runtime=runtime)
    digest = layouts.image(layout, layer, env=["PATH=/opt/bin:/bin", "GREETING=hello"])["digest"]
    done = under("greet > out/b; ! test -e /usr/bin/id", image=f"oci:{layout}@{digest}")
    assert (done.returncode, done.out) == (0, {"b": "hello\n"}), done.stderr
