import json
import subprocess
from pathlib import Path

import pytest

from outgate.base.state_dir import StateDir
from outgate.ca.client_env import client_environment
from tests.deploy import image
from tests.deploy.chart import DEPLOY
from tests.deploy.container import Container, volume
from tests.lab import addresses
from tests.lab.seal import REPOSITORY
from tests.lab.world import find_program

pytestmark = [pytest.mark.needs("docker-compose"), pytest.mark.timeout(300)]

AGENT = "172.30.0.130"


@pytest.fixture(scope="module")
def project():
    argv = ["docker-compose", "--file", DEPLOY / "compose/compose.yaml", "config", "--format", "json"]
    return json.loads(subprocess.check_output(argv, text=True).replace("$$", "$"))


@pytest.fixture
def network(lab, project):
    """The gateway's address, an agent's, and the first port that needs no privilege, in the lab."""
    gateway = project["services"]["gateway"]
    both = gateway["networks"]["sandbox"]["ipv4_address"], AGENT
    setting = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
    before = setting.read_text()
    setting.write_text(gateway["sysctls"]["net.ipv4.ip_unprivileged_port_start"])
    for address in both:
        subprocess.run([find_program("ip"), "address", "add", address, "dev", "lo"], check=True)
    yield
    for address in both:
        subprocess.run([find_program("ip"), "address", "del", f"{address}/32", "dev", "lo"], check=True)
    setting.write_text(before)


def test_the_agent_has_only_the_internal_network_and_no_keys(project):
    agent = project["services"]["agent"]
    assert [project["networks"][name].get("internal") for name in agent["networks"]] == [True]
    assert [(one["source"], one.get("read_only")) for one in agent["volumes"]] == [("trust", True)]
    assert not any(service.get("ports") for service in project["services"].values())


def test_the_agent_gets_what_outgate_env_prints(project, tmp_path):
    printed = client_environment(StateDir(tmp_path), "http://172.30.0.2:8080")
    directory = printed["SSL_CERT_FILE"].rpartition("/")[0]
    expected = {name: value.replace(directory, "/trust") for name, value in printed.items()}
    assert project["services"]["agent"]["environment"] == expected | {"HOME": "/tmp"}


def test_the_build_finds_its_files(project):
    build = project["services"]["gateway"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(DEPLOY / "Containerfile")
    sources = [
        word for line in image.instructions("COPY") if "--from" not in line for word in line.split()[:-1]
    ]
    assert sources
    assert [source for source in sources if not (REPOSITORY / source).exists()] == []


@pytest.mark.needs("bwrap", "setpriv", "catatonit", "curl", "dig", root=True)
@pytest.mark.usefixtures("network", "origin")
def test_the_services_work_together(project, tmp_path, ca, dns):
    dns.set("api.example.com", addresses.ORIGIN)
    services = project["services"]
    named = {name: volume(tmp_path / name, image.UID) for name in project["volumes"]}

    def container(name, uid=image.UID, env=image.VARIABLES):
        mounts = {
            one["target"]: (named.get(one["source"], one["source"]), not one.get("read_only"))
            for one in services[name]["volumes"]
        }
        return Container(ca, uid, mounts, env)

    gateway, agent = container("gateway"), container("agent", 1000, services["agent"]["environment"])
    with gateway.serving(*image.ENTRYPOINT, *services["gateway"]["command"]):
        gateway.run(*services["gateway"]["healthcheck"]["test"][1:])
        container("trust").run(*services["trust"]["entrypoint"])
        assert sorted(path.name for path in named["trust"].iterdir()) == ["ca-bundle.p12", "ca-bundle.pem"]
        curl = ("curl", "-sS", "--interface", AGENT, "-o", "/dev/null", "-w", "%{http_code}")
        assert agent.run(*curl, "https://api.example.com/") == "200"
        assert agent.run(*curl, "http://origin.test/") == "403"
        dig = ("dig", "+short", "+timeout=30", "-b", AGENT, f"@{services['agent']['dns'][0]}")
        assert agent.run(*dig, "api.example.com").split() == [addresses.ORIGIN]
