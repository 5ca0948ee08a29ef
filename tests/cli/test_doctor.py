"""`outgate doctor` on this host, and with programs broken or taken away."""

import json
import subprocess

import pytest

from tests.lab.gateway import OUTGATE
from tests.lab.stand_in import BROKEN, stand_in
from tests.lab.vm_image import image_path

pytestmark = [pytest.mark.needs("runsc", root=True), pytest.mark.timeout(300)]


def doctor(cell, *flags, as_user=False):
    home = cell.directory(as_user=as_user)
    env = {"HOME": str(home), "TMPDIR": str(home), "OUTGATE_POLICY": "not-for-doctor.yaml"}
    user = cell.as_ordinary_user() if as_user else {}
    done = subprocess.run(
        [*OUTGATE, "doctor", *flags], env=env, cwd=home, capture_output=True, text=True, **user
    )
    assert (done.stderr, list(home.iterdir())) == ("", [])
    return done


def by_name(checks):
    return {check["name"]: check for check in checks}


def test_a_runtime_counts_only_if_it_starts(cell):
    with stand_in("bwrap", BROKEN):
        done = doctor(cell, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["strongest"], found["serve"]["works"]) == (0, "gvisor", True)
    namespace = by_name(found["runtimes"])["namespace"]
    assert not namespace["works"] and "broken" in namespace["detail"]
    assert [limit["works"] for limit in found["limits"]] == [True] * 6
    assert by_name(found["host"])["cgroups"]["detail"].startswith(("v1 with", "v2 with"))


@pytest.mark.parametrize("microvm", ["qemu"], indirect=True)
@pytest.mark.timeout(900)
def test_emulation_is_named_and_never_the_strongest(cell, microvm):
    found = json.loads(doctor(cell, "--json", f"--vm-image={image_path()}").stdout)
    qemu, kvm = by_name(found["runtimes"])["qemu"], by_name(found["host"])["KVM"]
    assert qemu["works"], qemu
    if not kvm["works"]:
        assert qemu["emulated"] and "no security boundary" in qemu["detail"]
        assert kvm["detail"] in qemu["detail"] and found["strongest"] == "gvisor"


def test_an_ordinary_user_is_told_which_limits_they_lack(cell):
    found = json.loads(doctor(cell, "--json", as_user=True).stdout)
    assert found["strongest"] == "namespace"
    limits = by_name(found["limits"])
    assert limits["wall_time_seconds"]["works"] and limits["output_bytes"]["works"]
    assert not limits["memory_mb"]["works"] and "cannot enforce memory_mb" in limits["memory_mb"]["detail"]


def test_with_no_runtime_it_gives_the_commands_and_a_warning(cell):
    with stand_in("bwrap", None), stand_in("runsc", None), stand_in("nft", None):
        done = doctor(cell)
    assert done.returncode == 1
    for words in (
        "apt-get install runsc",
        "apt-get install nftables",
        "apt-get install bubblewrap",
        "Proxy variables alone enforce nothing",
    ):
        assert words in done.stdout
