"""How the limits and the sharing flags of `outgate run` combine with a contract. No cell starts here."""

import json

import pytest

from outgate.base.errors import OutgateError
from outgate.cli.run.flags import Flags
from outgate.cli.run.plan import make_plan
from outgate.runtime.spec import Copies, Resources

LIMITS = {"resources": {"memory_mb": 512, "cpu_millis": 4000, "process_limit": 100, "output_bytes": 9}}


@pytest.fixture
def spec(tmp_path):
    def planning(sections=None, **flags):
        if sections is not None:
            flags["contract"] = tmp_path / "contract.yaml"
            flags["contract"].write_text(json.dumps({"execution_contract": sections}))
        return make_plan(Flags(("true",), state_dir=tmp_path / "state", **flags))[0].spec

    return planning


def test_limits_need_no_contract_and_leave_the_workspace_shared(spec, tmp_path):
    made = spec(workspace=tmp_path, memory="2GiB", cpus=".5", pids="1,024", disk="1.5 GB")
    assert made.resources == Resources(500, 2 << 30, 1024, 1_500_000_000)
    assert (made.files.workspace, made.files.copies) == (tmp_path, None)


def test_beside_a_contract_the_smaller_limit_holds(spec):
    made = spec(LIMITS, memory="2GiB", cpus="2", disk="10GiB")
    assert made.resources == Resources(2000, 512 << 20, 100, 10 << 30, None, 9)


@pytest.mark.parametrize(
    ("flag", "text", "fix"),
    [
        ("memory", "512", "no known unit"),
        ("memory", "512B", "at least 1MiB"),
        ("memory", "", "not a size"),
        ("disk", "0GiB", "leave it out"),
        ("disk", "-1GiB", "not a size"),
        ("cpus", "0", "leave it out"),
        ("cpus", "0.0001", "from 0.001 to 4096"),
        ("cpus", "4097", "from 0.001 to 4096"),
        ("cpus", "1,5", "like 2 or 0.5"),
        ("cpus", "500m", "like 2 or 0.5"),
        ("cpus", "nan", "like 2 or 0.5"),
        ("pids", "-1", "whole number"),
        ("pids", "4000001", "from 1 to 4000000"),
    ],
)
def test_a_bad_limit_is_refused_with_its_fix(spec, flag, text, fix):
    with pytest.raises(OutgateError, match=f"^--{flag} cannot be '{text}'.*{fix}"):
        spec(**{flag: text})


@pytest.mark.parametrize("sections", [LIMITS, {}, {"filesystem": {"readonly_root": True}}])
def test_a_contract_that_lists_no_files_neither_hides_nor_shares_a_workspace_unasked(
    spec, tmp_path, sections
):
    with pytest.raises(OutgateError, match=r"lists no files.*add --workspace-mode"):
        spec(sections, workspace=tmp_path)
    assert spec(sections).files.copies == Copies()
    shared = spec(sections, workspace=tmp_path, workspace_mode="copy").files
    assert (shared.workspace, shared.copies) == (tmp_path, None)
    assert spec(sections, workspace_mode="copy").files.workspace is None


@pytest.mark.parametrize(
    "sections", [{"filesystem": {"readonly_inputs": []}}, {"cleanup": {"retain_outputs_only": True}}]
)
def test_no_flag_widens_the_files_of_a_contract(spec, tmp_path, sections):
    assert spec(sections, workspace=tmp_path).files.copies == Copies()
    for flags in ({"workspace_mode": "live"}, {"rw": (tmp_path,)}):
        with pytest.raises(OutgateError, match="the contract decides which files"):
            spec(sections, workspace=tmp_path, **flags)
