import re
from pathlib import Path
from pathlib import PurePosixPath as P

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.contract import Contract, NetworkMode, load_contract
from outgate.runtime.spec import Copies, Resources, User

DIGEST = "sha256:" + "ab" * 32
WHOLE = f"""\
version: 1
execution_contract:
  image: registry.example.com/team/reports:v2@{DIGEST}
  identity: {{uid: 4000, gid: 4001}}
  filesystem:
    readonly_root: true
    readonly_inputs: [data/orders.json, ./lib/]
    writable_paths: [build/]
    output_allowlist: [build/report.pdf, build/pages/]
  network:
    mode: allowlist
    allowed_domains: ["*.example.org", "git.example.com:8443"]
  resources:
    cpu_millis: 250
    memory_mb: 300
    process_limit: 20
    disk_mb: 5
    wall_time_seconds: 45
    output_bytes: 2_000_000
  credentials: []
  cleanup: {{destroy_runtime: yes, retain_outputs_only: true}}
"""


@pytest.fixture
def load(tmp_path):
    def loading(text, encoding="utf-8"):
        (tmp_path / "contract.yaml").write_bytes(text.encode(encoding))
        return load_contract(tmp_path / "contract.yaml")

    return loading


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_every_field_is_read(load, newline, encoding):
    assert load(WHOLE.replace("\n", newline), encoding) == Contract(
        User(4000, 4001),
        Copies(
            (P("data/orders.json"), P("lib")), (P("build"),), (P("build/report.pdf"),), (P("build/pages"),)
        ),
        Resources(250, 300 << 20, 20, 5 << 20, 45, 2_000_000),
        f"docker://registry.example.com/team/reports@{DIGEST}",
        ("*.example.org", "git.example.com:8443"),
        NetworkMode.ALLOWLIST,
        decides_files=True,
    )


def test_what_is_left_out_is_closed(load):
    closed = Contract(User(), Copies(), Resources(), None, (), None)
    assert load("execution_contract: {}") == closed


def test_a_layout_is_found_from_the_contract(load, tmp_path):
    image = load(f"execution_contract:\n  image: oci:images/base@{DIGEST}").image
    assert image == f"oci:{tmp_path}/images/base@{DIGEST}"


def test_the_manual_s_example_loads(load):
    page = (
        (Path(__file__).parents[2] / "docs/guides/cells.md").read_text().partition("execution contract\n")[2]
    )
    assert load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]).resources.memory_bytes == 256 << 20


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("version: 1", "version: 2", 1, "write version: 1"),
        (f"@{DIGEST}", "", 3, "not pinned by digest"),
        ("registry.example.com/team", "--debug", 3, "names no image"),
        ("uid: 4000", "uid: 0", 4, "never runs as root"),
        ("gid: 4001", "gid: root", 4, "never runs as root"),
        ("uid: 4000", "uid: 4294967296", 4, "from 1 to"),
        ("uid: 4000", "uid: 00", 4, "leading zero"),
        ("readonly_root: true", "readonly_root: false", 6, "always read-only"),
        ("./lib/", "/etc", 7, "not relative"),
        ("./lib/", "lib/../../x", 7, "without .."),
        ("./lib/", r"lib\x", 7, "backslash"),
        ("./lib/", r'"a\0b"', 7, "control"),
        ("./lib/", "build", 8, "both"),
        ("[build/]", "build/, tmp/", 8, "several paths"),
        ("build/report.pdf", "build/*.pdf", 9, "wildcard"),
        ("build/report.pdf", "builder/report.pdf", 9, "could not write"),
        ("./lib/", "build/report.pdf", 9, "could not write"),
        ("[build/]", "[build/report.pdf]", 9, "cannot be a file"),
        ("mode: allowlist", "mode: open", 11, "allowlist, deny"),
        ("mode: allowlist", "mode: deny", 12, "allows no host"),
        ("git.example.com:8443", "git.example.com/repo", 12, "no path"),
        ("cpu_millis: 250", "cpu_millis: 0.5", 14, "whole number"),
        ("memory_mb: 300", "memory_gb: 1", 15, "use memory_mb"),
        ("memory_mb: 300", "memory_mb:", 15, "is empty"),
        ("process_limit: 20", "process_limit: -1", 16, "whole number"),
        ("disk_mb: 5", "disk_mb: 0", 17, "from 1 to"),
        ("credentials: []", "credentials: [deploy-key]", 20, "names of the config's secrets"),
        ("destroy_runtime: yes", "destroy_runtime: no", 21, "never outlives"),
        ("retain_outputs_only: true", "retain_outputs_only: false", 21, "only declared outputs"),
        (WHOLE, "# nothing\n", 1, "is empty"),
        (WHOLE, "version: 1\n", 1, "execution_contract is missing"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_line(load, old, new, line, words):
    with pytest.raises(OutgateError, match=rf"contract\.yaml:{line}: .*{re.escape(words)}"):
        load(WHOLE.replace(old, new))
