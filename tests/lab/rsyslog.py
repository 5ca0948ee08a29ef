"""A real rsyslog on loopback, with its default size limit. It writes what it parsed as JSON lines."""

import json
import socket
import subprocess

import psutil

from tests.lab.waiting import wait_for
from tests.lab.world import find_program

_FIELDS = (
    "protocol-version",
    "syslogfacility-text",
    "syslogseverity",
    "hostname",
    "app-name",
    "msgid",
    "msg",
)


class Rsyslog:
    """An rsyslog server. Over TLS it demands a client certificate from `ca`."""

    def __init__(self, directory, scheme, ca=None):
        with socket.socket(type=socket.SOCK_DGRAM if scheme == "udp" else socket.SOCK_STREAM) as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self._directory, self._output = directory, directory / "received.jsonl"
        tls = ""
        input = "imudp" if scheme == "udp" else "imtcp"
        module = f'load="{input}"'
        if scheme == "tls":
            own = ca.issue("127.0.0.1")
            tls = (
                f'defaultNetstreamDriverCAFile="{ca.path}" defaultNetstreamDriverCertFile="{own}" '
                f'defaultNetstreamDriverKeyFile="{own}"'
            )
            module += ' streamDriver.name="gtls" streamDriver.mode="1" streamDriver.authMode="x509/certvalid"'
        fields = "\n".join(f'property(outname="{name}" name="{name}" format="jsonf")' for name in _FIELDS)
        (directory / "rsyslog.conf").write_text(f"""
            global(workDirectory="{directory}" net.enableDNS="off" {tls})
            module({module})
            template(name="parsed" type="list" option.jsonf="on") {{
                {fields}
                property(outname="time" name="timereported" dateFormat="rfc3339" format="jsonf")
            }}
            ruleset(name="feed") {{ action(type="omfile" file="{self._output}" template="parsed") }}
            input(type="{input}" address="127.0.0.1" port="{self.port}" ruleset="feed")
            action(type="omfile" file="{directory}/own.log")
        """)
        self.start()

    def start(self):
        config = self._directory / "rsyslog.conf"
        self._process = subprocess.Popen([find_program("rsyslogd"), "-n", "-f", config, "-i", "NONE"])
        process = psutil.Process(self._process.pid)
        wait_for(
            lambda: any(c.laddr.port == self.port for c in process.net_connections()), "rsyslog to listen"
        )

    def kill(self):
        self._process.kill()
        self._process.wait()

    def messages(self, at_least):
        def read():
            lines = self._output.read_bytes().split(b"\n")[:-1] if self._output.exists() else []
            return len(lines) >= at_least and [json.loads(line) for line in lines]

        return wait_for(read, f"{at_least} messages")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
