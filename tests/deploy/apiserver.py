"""A real kube-apiserver and etcd on loopback. There is no node, so objects are judged and stored, not run."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import httpx

from tests.lab.waiting import DEADLINE, wait_for

# Below the ephemeral ports. The lab has no other user of them.
_ETCD, _ETCD_PEER, _PORT = "http://127.0.0.1:22379", "http://127.0.0.1:22380", 26443


class Cluster:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def kubectl(self, *words, objects=()):
        argv = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.kubeconfig}.cache", *words]
        text = "\n".join(map(json.dumps, objects))
        return subprocess.run(argv, input=text, capture_output=True, text=True, timeout=3 * DEADLINE)

    def create(self, *objects):
        """A warning, such as Pod Security's about a pod template, fails it too."""
        return self.kubectl("create", "--validate=strict", "--warnings-as-errors", "-f-", objects=objects)


@contextmanager
def cluster(directory, ca):
    token, pair, url = secrets.token_hex(16), ca.issue("127.0.0.1"), f"https://127.0.0.1:{_PORT}"
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd = {
        "data-dir": directory / "data",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), _ETCD),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), _ETCD_PEER),
        "initial-cluster": f"default={_ETCD_PEER}",
    }
    apiserver = {
        "etcd-servers": _ETCD,
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": _PORT,
        "endpoint-reconciler-type": "none",
        **dict.fromkeys(("tls-cert-file", "tls-private-key-file"), pair),
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), pair),
        "service-account-issuer": url,
        "token-auth-file": directory / "tokens",
        "service-cluster-ip-range": "10.96.0.0/16",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default ones
    }
    config = {
        "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority": str(ca.path)}}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    (directory / "kubeconfig").chmod(0o600)
    with ExitStack() as stack:
        options = {"verify": ca.client_context(), "headers": {"Authorization": f"Bearer {token}"}}
        client = stack.enter_context(httpx.Client(trust_env=False, **options))
        _start(stack, directory / "etcd", etcd, client, f"{_ETCD}/health")
        _start(stack, directory / "kube-apiserver", apiserver, client, f"{url}/readyz")
        yield Cluster(directory / "kubeconfig")


def _start(stack, log, flags, client, health):
    """The program has the name of its log."""
    with log.open("wb") as output:
        argv = [log.name, *(f"--{flag}={value}" for flag, value in flags.items())]
        process = stack.enter_context(subprocess.Popen(argv, stdout=output, stderr=output))
    stack.callback(process.kill)

    def healthy():
        assert process.poll() is None, log.read_text()[-4000:]
        try:
            return client.get(health).status_code == 200
        except httpx.TransportError:
            return False

    wait_for(healthy, lambda: log.read_text()[-4000:], 5 * DEADLINE)
