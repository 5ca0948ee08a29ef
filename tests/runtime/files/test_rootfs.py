import os
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def facts(done):
    """The `name=value` lines that a cell printed."""
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def snapshot(directory):
    return {
        path: (path.lstat().st_mode, path.lstat().st_ctime_ns) for path in (directory, *directory.rglob("*"))
    }


def test_a_cell_has_the_tools_and_the_ca_and_little_else(cell, runtime):
    outside = cell.directory({"marker": "x"})
    tools = cell.directory({"bin/greet": "#!/bin/sh\necho hello\n"})
    (tools / "bin/greet").chmod(0o700)
    script = f"""
        echo user=$(id -un); echo cwd=$PWD; echo home=$(ls -A ~); echo path=$PATH; echo leak=$LEAK
        echo greeting=$(greet)
        echo seen=$(ls -d /etc/shadow /etc/pip.conf /etc/npmrc /etc/apt /etc/ssl/private /etc/machine-id \\
            /root /var/lib /run/* {outside})
        echo writable=$(for d in / /etc /usr /usr/bin /etc/ssl/certs {tools} /tmp ~ .
            do touch $d/x && echo $d; done)
        echo hashed=$(openssl verify -no-CAfile -no-CAstore -CApath /etc/ssl/certs \\
            $(find /etc/ssl/certs -type f -name '*.[01]') | cut -d' ' -f2)
        echo bundles=$(cat $SSL_CERT_FILE | md5sum; md5sum </etc/ssl/cert.pem; md5sum </etc/pki/tls/cert.pem)
    """
    env = {"LEAK": "1", "PATH": f"{outside}:{tools}/bin:.:{os.environ['PATH']}"}
    found = facts(cell("sh", "-c", script, flags=["--ro", tools], env=env))
    assert found.pop("path").startswith(f"{tools}/bin:/")
    if runtime.is_vm:  # its image has these of its own
        found["seen"] = " ".join({*found["seen"].split()} & {str(outside)})
    assert len(set(found.pop("bundles").split())) == 2  # one sum, and "-"
    assert found == {
        "user": "cell",
        "cwd": "/workspace",
        "home": ".pki",
        "leak": "",
        "greeting": "hello",
        "seen": "",
        "writable": "/tmp /home/cell .",
        "hashed": "OK",
    }


def test_hidden_paths_are_hidden_under_every_name(cell, runtime):
    work = cell.directory(
        {"sub/token": "secret", "vault/inner/key": "secret", "open": "public", "mounted/x": ""}
    )
    (work / "linked").hardlink_to(work / "sub/token")
    (work / "pointer").symlink_to("sub/token")
    subprocess.run(["mount", "--bind", work / "vault/inner", work / "mounted"], check=True)
    flags = ["--workspace", work, "--hide", work / "pointer", "--hide", work / "vault"]
    flags += ["--hide", "/usr/bin/tac", "--state-dir", work / "state"]
    flags += [] if runtime.is_vm else ["--env", "TOOL=/usr/bin/tac"]  # a microVM has none of the host's
    script = """
        echo read=$(cat sub/token linked pointer vault/inner/key mounted/key open $TOOL)
        echo state=$(ls -A state)
        echo moved=$(for each in state vault; do mv $each other && echo $each; done)
        mv sub other; echo after=$(cat sub/token other/token)
    """
    try:
        seen = facts(cell("sh", "-c", script, flags=flags))
        assert seen == {"read": "public", "state": "", "moved": "", "after": ""}
        assert (work / "sub/token").read_text() == "secret"
    finally:
        subprocess.run(["umount", work / "mounted"], check=True)


def test_a_signing_key_outside_the_state_directory_is_hidden(cell):
    key = Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    work = cell.directory(
        {"signing.key": key.decode(), "config.yaml": "version: 1\naudit_key: signing.key\n"}
    )
    (work / "signing.key").chmod(0o600)
    flags = ["--workspace", work, "--state-dir", cell.directory() / "state"]
    for config in (["--config", work / "config.yaml"], []):  # the second run finds it by the link
        done = cell("sh", "-c", "cat signing.key; ls", flags=[*flags, *config])
        assert "signing.key" in done.stdout and "PRIVATE" not in done.stdout, done.stderr


def test_the_links_of_a_root_file_system_lead_nowhere(cell, runtime):
    victim = cell.directory({"passwd": "host", "certs/kept": "host"})
    root = cell.directory({"etc/own": "image", "bin/.keep": ""})
    shutil.copy(shutil.which("busybox"), root / "bin/busybox")
    for library in subprocess.run(
        ["ldd", root / "bin/busybox"], capture_output=True, text=True
    ).stdout.split():
        if library.startswith("/"):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    for name in ("etc/ssl", "home", "tmp", "workspace", "proc", "dev"):
        (root / name).symlink_to(victim)
    for name in ("etc/passwd", "etc/resolv.conf"):
        (root / name).symlink_to(victim / "passwd")
    (root / "bin/sh").symlink_to("busybox")
    before = snapshot(victim), snapshot(cell.own(root))
    script = """
        echo own=$(busybox cat /etc/own); echo user=$(busybox id -un); echo tools=$(busybox ls /usr/bin)
        echo writable=$(for d in / /etc /bin /tmp ~ .; do busybox touch $d/x && echo $d; done)
    """
    found = facts(cell("/bin/sh", "-c", script, flags=["--rootfs", root]))
    assert found == {"own": "image", "user": "cell", "tools": "", "writable": "/tmp /home/cell ."}
    assert (snapshot(victim), snapshot(root)) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workspace", "/"], "home directory"),
        (["--workspace", "{home}"], "home directory"),
        (["--ro", "/proc/sys"], "has its own"),
        (["--workspace", "{home}/project", "--hide", "{home}"], "hidden from cells"),
    ],
)
def test_what_a_cell_must_not_be_given_is_refused(cell, flags, cause):
    home = cell.directory({"project/file": ""})
    done = cell("true", flags=[flag.format(home=home) for flag in flags], env={"HOME": str(home)})
    assert done.returncode == 125
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(Path(home).rglob("*")) == [home / "project", home / "project/file"]


def test_what_ends_with_the_run_is_bounded_and_off_the_journals_disk(cell, runtime):
    done = cell("stat", "-f", "-c", "%b %S", "/tmp", "/home/cell", "/workspace", "/dev/shm")
    sizes = [int(blocks) * int(size) for blocks, size in map(str.split, done.stdout.splitlines())]
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    assert sizes == [pytest.approx(half, rel=0.002)] * 4, done.stderr


def test_gvisors_shared_memory_is_no_larger_than_the_disk_limit(cell):
    work = cell.directory({"contract.yaml": "version: 1\nexecution_contract:\n  resources: {disk_mb: 2}\n"})
    script = "head -c 1M /dev/zero >/dev/shm/a && echo fits; head -c 2M /dev/zero >/dev/shm/b"
    done = cell("sh", "-c", script, flags=["--contract", work / "contract.yaml"], runtime="gvisor")
    assert done.stdout == "fits\n"
    assert "No space left" in done.stderr


def test_a_home_among_the_tools_is_not_shown(cell, runtime):
    real = cell.directory({"key": "secret", "project/file": ""})
    real.chmod(0o755)
    subprocess.run(["mount", "--no-mtab", "--bind", real, "/usr/src"], check=True)  # in the lab's namespace
    try:
        flags = ["--workspace", "/usr/src/project"]
        done = cell("sh", "-c", "ls ..; touch new; ls", flags=flags, env={"HOME": "/usr/src"})
    finally:
        subprocess.run(["umount", "--no-mtab", "/usr/src"], check=True)
    assert done.stdout.split() == ["project", "file", "new"], done.stderr


@pytest.mark.parametrize(("mode", "listed"), [("live", "root\n"), ("sync", "moved\n")])
def test_a_root_file_system_in_the_workspace_cannot_be_changed(cell, mode, listed):
    work = cell.directory({"root/marker": ""})
    for name in ("bin", "lib", "lib64"):
        (work / "root" / name).symlink_to(f"usr/{name}")
    flags = ["--workspace", work, "--rootfs", work / "root", "--ro", "/usr", "--workspace-mode", mode]
    done = cell("sh", "-c", "echo changed >root/marker; mv root moved; ls", flags=flags)
    assert done.stdout == listed, done.stderr
    assert (work / "root/marker").read_text() == ""


def test_a_state_directory_in_the_workspace_brings_none_of_the_runs_mounts(cell):
    """They are tmpfs, for which Linux before 6.3 refuses to map the workspace's owner."""
    work = cell.directory({"open": "public"})
    done = cell("cat", "/proc/self/mountinfo", flags=["--workspace", work, "--state-dir", work / "state"])
    places = [line.split()[4] for line in done.stdout.splitlines()]
    assert {place for place in places if place.startswith(f"{work}/state")} == {f"{work}/state"}
