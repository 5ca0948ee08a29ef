import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.runtime import oci
from outgate.runtime.oci import image_env, unpack_image
from outgate.runtime.spec import CannotStart
from tests.runtime import layouts

pytestmark = pytest.mark.needs("umoci", "skopeo")


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


@pytest.fixture
def layout(tmp_path):
    return tmp_path / "a: layout"


def kept(state):
    return sorted(path.name for path in (state.path / "images").iterdir() if path.is_dir())


def test_layers_are_applied_and_the_image_is_kept(layout, state):
    digest = layouts.image(layout, {"a": b"1", "b": b"2"}, {".wh.a": b""}, env=["PATH=/opt/bin"])["digest"]
    layouts.image(layout, {"newer": b""})
    root = unpack_image(f"oci:{layout}@{digest}", state)
    assert os.listdir(root) == ["b"]
    assert image_env(root) == {"PATH": "/opt/bin"}
    shutil.rmtree(layout)
    assert unpack_image(f"{layout}@{digest}", state) == root


def test_an_index_gives_this_host_s_variant(layout, state):
    entries = [
        layouts.image(layout, {name: b""}) | {"platform": {"os": "linux", "architecture": name}}
        for name in ("mips", "amd64", "arm64")
    ]
    digest = layouts.blob(layout, "index.v1+json", {"schemaVersion": 2, "manifests": entries})["digest"]
    expected = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    assert os.listdir(unpack_image(f"oci:{layout}@{digest}", state)) == [expected]


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_content_that_differs_from_its_digest_is_refused(layout, state, part):
    def parts(content):
        digest = layouts.image(layout, {"a": content})["digest"]
        manifest = json.loads((layout / "blobs" / digest.replace(":", "/")).read_text())
        return {
            "manifest": digest,
            "config": manifest["config"]["digest"],
            "layer": manifest["layers"][0]["digest"],
        }

    good, other = parts(b"1"), parts(b"2")
    shutil.copy(*(layout / "blobs" / each[part].replace(":", "/") for each in (other, good)))
    with pytest.raises(CannotStart, match="digest"):
        unpack_image(f"oci:{layout}@{good['manifest']}", state)
    assert kept(state) == []


def test_a_layer_writes_nothing_outside(layout, state, tmp_path):
    digest = layouts.image(layout, {"link": str(tmp_path)}, {"link/written": b"x"})["digest"]
    unpack_image(f"oci:{layout}@{digest}", state)
    assert not (tmp_path / "written").exists()


def test_runs_at_once_share_one_copy_and_a_killed_run_s_remains_go(layout, state):
    digest = layouts.image(layout, {"a": b"1"})["digest"]
    for name in (digest.replace(":", "-"), "sha256-other"):
        (state.path / f"images/{name}.partial/rootfs/closed").mkdir(0, parents=True)
    with ThreadPoolExecutor(4) as pool:
        [root] = set(pool.map(unpack_image, [f"oci:{layout}@{digest}"] * 4, [state] * 4))
    assert os.listdir(root) == ["a"]
    assert kept(state) == [root.parent.name]


def test_a_registry_s_image_is_asked_of_skopeo_by_digest(layout, state, monkeypatch):
    layout = layout.with_name("plain")
    digest = layouts.image(layout, {"a": b"1"})["digest"]
    call = oci._call

    def from_the_layout(command, *rest):
        if command[0] == "skopeo":
            command[command.index(f"docker://registry.test/tools@{digest}")] = f"oci:{layout}"
        call(command, *rest)

    monkeypatch.setattr(oci, "_call", from_the_layout)
    assert os.listdir(unpack_image(f"registry.test/tools:v1@{digest}", state)) == ["a"]


@pytest.mark.parametrize(
    ("ending", "words"),
    [(":latest", "not pinned"), ("@sha256:abc", "not pinned"), ("@sha256:" + "1" * 64, "Cannot read")],
)
def test_a_bad_reference_is_explained(layout, state, ending, words):
    with pytest.raises(OutgateError, match=words):
        unpack_image(f"oci:{layout}{ending}", state)
