import pytest

from outgate.config.loader import load_config
from tests.control.calling import api_gateway
from tests.lab.embedded import embedded_gateway
from tests.lab.http1_peer import inspecting
from tests.limits.bodies import CONFIG, POLICY


@pytest.fixture(scope="module")
def proxy_gate(shared_lab):
    with inspecting(shared_lab) as gate:
        yield gate


@pytest.fixture(scope="module")
def api_gate(shared_lab):
    with api_gateway(shared_lab) as gate:
        yield gate
    assert "Traceback" not in gate.stderr, gate.stderr


@pytest.fixture(scope="module")
def holding_gate(shared_lab, tmp_path_factory):
    """Its caps on bodies are lowered in a config file, as an operator would."""
    directory = tmp_path_factory.mktemp("holding")
    (directory / "key").write_text("AKIDEXAMPLE0123456789")
    (directory / "secret").write_text("a-made-up-secret-key-0123456789")
    (directory / "config.yaml").write_text(CONFIG)
    config = load_config(directory / "config.yaml")
    with embedded_gateway(shared_lab, POLICY, caps=config.caps, config=config) as gate:
        yield gate
    assert "Traceback" not in gate.stderr, gate.stderr
