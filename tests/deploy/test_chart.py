import itertools

import pytest
import yaml

from outgate.base.state_dir import StateDir
from outgate.ca.client_env import client_environment
from tests.deploy.chart import CHART, FLEET, SINGLE, example_objects, example_pods, gateway_pod, helm, render
from tests.lab.seal import REPOSITORY

pytestmark = pytest.mark.needs("helm")

NAME = "kubernetes.io/metadata.name"
STORE = {"store": "redis://store:6379/0"}


@pytest.fixture(scope="module")
def single():
    return render(SINGLE)


@pytest.fixture(scope="module")
def fleet():
    return render(FLEET)


@pytest.mark.parametrize("files", [[], [SINGLE], [FLEET]])
def test_it_lints(files):
    done = helm("lint", "--strict", CHART, files=files)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_has_the_version_of_the_package():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (REPOSITORY / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicas": 2}, "needs a store"),
        ({"autoscaling": {"enabled": True}}, "needs a store"),
        ({"replicas": 2, "config": STORE}, "needs a shared CA"),
        ({"autoscaling": {"enabled": True, "maxReplicas": 1}}, "above maxReplicas"),
        ({"config": {"listen": "0.0.0.0:1"}}, "sets config.listen itself"),
        ({"files": {"serve.yaml": ""}}, "writes serve.yaml itself"),
        ({"policy": {"version": 1}}, "set config.allow_from"),
        ({"sandboxes": {"namespaces": ["outgate"]}}, "outside sandboxes.namespaces"),
        ({"serviceMonitor": {"enabled": True}}, "list Prometheus under admin.from"),
        ({"replica": 2}, "replica"),
        ({"sandboxes": {"namespaces": []}}, "namespaces"),
        ({"sandboxes": {"podSelector": {"role": "agent"}}}, "podSelector"),
        ({"podSecurityContext": {"runAsUser": 0}}, "runAsUser"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, message):
    done = helm("template", "outgate", CHART, values=values)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_new_config_or_file_restarts_the_pods_and_a_new_policy_does_not(single):
    assert gateway_pod(render(SINGLE, policy={"allow": ["other.example.com"]})) == gateway_pod(single)
    assert gateway_pod(render(SINGLE, config={"dry_run": True})) != gateway_pod(single)
    assert gateway_pod(render(SINGLE, files={"ceiling.yaml": "version: 1"})) != gateway_pod(single)


def selects(selector, labels):
    terms = [(key, [value]) for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", ()):
        assert term["operator"] == "In"
        terms.append((term["key"], term["values"]))
    return all(labels.get(key) in values for key, values in terms)


def passes(objects, direction, pod, other, port):
    """NetworkPolicy's rules at one end. A pod is a namespace, or None for an outside host, and labels."""

    def is_other(peer):
        assert "ipBlock" not in peer
        namespace = peer.get("namespaceSelector", {"matchLabels": {NAME: pod[0]}})
        return (
            other[0]
            and selects(namespace, {NAME: other[0]})
            and selects(peer.get("podSelector", {}), other[1])
        )

    policies = [
        one["spec"]
        for (kind, namespace, _), one in objects.items()
        if (kind, namespace) == ("NetworkPolicy", pod[0])
        and direction in one["spec"]["policyTypes"]
        and selects(one["spec"]["podSelector"], pod[1])
    ]
    side = "to" if direction == "Egress" else "from"
    return not policies or any(
        (not rule.get(side) or any(map(is_other, rule[side])))
        and (not rule.get("ports") or port in [(one["protocol"], one["port"]) for one in rule["ports"]])
        for policy in policies
        for rule in policy.get(direction.lower(), ())
    )


def routes(objects):
    """Who can connect to whom, and on which port, among some likely neighbours."""
    labels = gateway_pod(objects)["metadata"]["labels"]
    pods = {
        "gateway": ("outgate", labels),
        "store": ("outgate", {"app": "valkey"}),
        "sandbox": ("sandboxes", {}),
        "sandbox with the gateway's labels": ("sandboxes", labels),
        "cluster DNS": ("kube-system", {"k8s-app": "kube-dns"}),
        "Prometheus": ("monitoring", {}),
        "outside": (None, {}),
    }
    ports = list(itertools.product(("TCP", "UDP", "SCTP"), (53, 443, 5354, 6379, 8080, 9080)))
    return {
        (source, target, port)
        for (source, one), (target, other) in itertools.permutations(pods.items(), 2)
        for port in ports
        if passes(objects, "Egress", one, other, port) and passes(objects, "Ingress", other, one, port)
    }


def ports_behind(objects, service):
    (container,) = gateway_pod(objects)["spec"]["containers"]
    named = {port["name"]: (port["protocol"], port["containerPort"]) for port in container["ports"]}
    spec = objects["Service", "outgate", service]["spec"]
    assert spec["selector"].items() <= gateway_pod(objects)["metadata"]["labels"].items()
    return {(port["protocol"], port["port"]): named[port["targetPort"]] for port in spec["ports"]}


def test_a_sandbox_reaches_only_the_proxy_and_dns_and_nothing_reaches_it(single, fleet):
    for objects in (single, fleet):
        behind = ports_behind(objects, "outgate")
        assert set(behind) == {("TCP", 8080), ("UDP", 53), ("TCP", 53)}
        assert {route for route in routes(objects) if "sandbox" in route[:2]} == {
            ("sandbox", "gateway", port) for port in behind.values()
        }


def test_others_reach_only_the_admin_port_and_only_if_listed(single, fleet):
    def others(objects):
        return {(by, port) for by, to, port in routes(objects) if to == "gateway" and "sandbox" not in by}

    assert others(single) == set()
    assert others(fleet) == {("Prometheus", ("TCP", 9080))}


def test_the_monitor_finds_each_pod_once(fleet):
    monitor = fleet["ServiceMonitor", "outgate", "outgate"]["spec"]
    services = [one for (kind, _, _), one in fleet.items() if kind == "Service"]
    (found,) = [one for one in services if selects(monitor["selector"], one["metadata"]["labels"])]
    assert [port["name"] for port in found["spec"]["ports"]] == [monitor["endpoints"][0]["port"]]
    assert ports_behind(fleet, found["metadata"]["name"]) == {("TCP", 9080): ("TCP", 9080)}


def test_sandboxes_get_what_outgate_env_prints(single, tmp_path):
    printed = client_environment(StateDir(tmp_path), "http://outgate.outgate.svc:8080")
    directory = printed["SSL_CERT_FILE"].rpartition("/")[0]
    expected = {name: value.replace(directory, "/trust") for name, value in printed.items()}
    assert single["ConfigMap", "sandboxes", "outgate-env"]["data"] == expected


def test_the_examples_fit_the_chart(single):
    address = single["Service", "outgate", "outgate"]["spec"]["clusterIP"]
    for spec in example_pods().values():
        assert (spec["dnsPolicy"], spec["dnsConfig"]) == ("None", {"nameservers": [address]})
        assert spec["hostAliases"] == [{"ip": address, "hostnames": ["outgate.outgate.svc"]}]
        assert (
            "ConfigMap",
            "sandboxes",
            spec["containers"][0]["envFrom"][0]["configMapRef"]["name"],
        ) in single
    (template,) = [one for one in example_objects() if one["kind"] == "SandboxTemplate"]
    assert template["spec"]["networkPolicyManagement"] == "Unmanaged"
