"""Runs the chart's pod with its volumes laid out, owned and updated as the kubelet does it."""

import os
import stat
import tempfile
from pathlib import Path

import httpx

from tests.deploy import image
from tests.deploy.chart import gateway_pod
from tests.deploy.container import Container, volume
from tests.lab import addresses
from tests.lab.waiting import DEADLINE

POD_IP = addresses.GATEWAY_SIDE


class Pod:
    def __init__(self, directory, ca, objects, secrets=None):
        """`secrets` has each Secret's files by name."""
        self._spec = gateway_pod(objects)["spec"]
        (self._gateway,) = self._spec["containers"]
        self._directory, self._secrets = directory, secrets
        self._group = self._spec["securityContext"]["fsGroup"]
        mounts = {
            mount["mountPath"]: (volume(directory / mount["name"]), not mount.get("readOnly"))
            for mount in self._gateway["volumeMounts"]
        }
        self.state_dir = directory / "journal/state"
        self.give_volumes_to_group()
        self.project(objects)
        env = image.VARIABLES | {each["name"]: each["value"] for each in self._gateway["env"]}
        self.container = Container(ca, self._spec["securityContext"]["runAsUser"], mounts, env, [self._group])

    def running(self):
        return self.container.serving(*image.ENTRYPOINT, *self._gateway["args"])

    def port(self, name):
        return next(port["containerPort"] for port in self._gateway["ports"] if port["name"] == name)

    def probes(self):
        """The statuses of the startup, readiness and liveness probes, which verify no certificate."""
        gets = [self._gateway[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        urls = [f"{get['scheme'].lower()}://{POD_IP}:{self.port(get['port'])}{get['path']}" for get in gets]
        return [httpx.get(url, verify=False, trust_env=False, timeout=DEADLINE).status_code for url in urls]

    def give_volumes_to_group(self):
        """What `fsGroup` does to a new volume; and at every mount, with drivers that do it themselves."""
        for path in (
            self._directory / "tmp",
            self._directory / "journal",
            *self._directory.glob("journal/**/*"),
        ):
            if not path.is_symlink():
                os.chown(path, -1, self._group)
                path.chmod(stat.S_IMODE(path.stat().st_mode) | (0o2770 if path.is_dir() else 0o660))

    def project(self, objects):
        for each in self._spec["volumes"]:
            if source := each.get("configMap"):
                self._write(each["name"], objects["ConfigMap", "outgate", source["name"]]["data"], 0o644)
            elif source := each.get("secret"):
                self._write(each["name"], self._secrets[source["secretName"]], source["defaultMode"])

    def _write(self, name, files, mode):
        """Each file is a link into `..data`, which is a link that is replaced at every change."""
        top = self._directory / name
        version = Path(tempfile.mkdtemp(prefix="..", dir=top))
        for directory, directory_mode in ((top, 0o3777), (version, 0o2755)):
            os.chown(directory, 0, self._group)
            directory.chmod(directory_mode)
        for file, text in files.items():
            (version / file).write_text(text)
            (version / file).chmod(mode)
            if not (top / file).is_symlink():
                (top / file).symlink_to(f"..data/{file}")
        (top / "..data_tmp").symlink_to(version.name)
        (top / "..data_tmp").rename(top / "..data")
