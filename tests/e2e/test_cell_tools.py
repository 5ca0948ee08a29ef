"""Real tools in a cell, told nothing but their server's address: no proxy setting and no CA.

All run in one cell, which saves starting one each. Each leaves its output and status in the workspace.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import cargo_registry as crates
from tests.lab import go_proxy as modules
from tests.lab.git_origin import README

POLICY = """
version: 1
allow:
  - origin.test
  - index.test
  - npm.test
  - git.test
  - go.test
  - cargo.test
  - {host: raw.test, ports: [22], handling: raw}
"""

JAVA = """
import java.net.URI;
import java.net.http.*;

class Fetch {
    public static void main(String[] arguments) throws Exception {
        var request = HttpRequest.newBuilder(URI.create("https://origin.test/java")).build();
        var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.println(reply.body());
    }
}
"""

FILES = {
    "npm/package.json": "{}",
    "go/go.mod": "module lab.test/main\n\ngo 1.17\n\nrequire lab.test/app v1.0.0\n",
    "cargo/Cargo.toml": '[package]\nname = "main"\nversion = "1.0.0"\n'
    '[dependencies]\nlab-app = { version = "1", registry = "lab" }\n',
    "cargo/src/lib.rs": "",
    "java/Fetch.java": JAVA,
}

USE_THE_WHEEL = (
    "--target . --index-url https://index.test/simple/ lab-app >&2"
    " && $PYTHON -c 'import lab_app; print(lab_app.GREETING)'"
)

# A tool's command, what it must print, and what the journal must show as (host, method, path).
TOOLS = {
    "pip": (
        f"$PYTHON -m pip install --disable-pip-version-check --retries 0 {USE_THE_WHEEL}",
        "from the lab\n",
        [("index.test", "GET", "/simple/lab-app/")],
    ),
    "uv": (
        f"$UV pip install --python $PYTHON {USE_THE_WHEEL}",
        "from the lab\n",
        [("index.test", "GET", "/files/lab_library-1.0-py3-none-any.whl")],
    ),
    "npm": (
        "npm install --no-update-notifier --no-audit --fetch-retries=0 --registry=https://npm.test/"
        " @lab/app >&2 && node -p 'require(\"@lab/app\")'",
        "from the lab\n",
        [("npm.test", "GET", "/@lab%2fapp"), ("npm.test", "GET", "/lab-plain/-/lab-plain-1.0.0.tgz")],
    ),
    "node": (
        "node -e 'fetch(\"https://origin.test/node\").then(reply => reply.text()).then(console.log)'",
        "hello\n",
        [("origin.test", "GET", "/node")],
    ),
    "git": (
        "git clone https://git.test/project . && cat README && echo new > README"
        " && git commit -qam Change && git push",
        README,
        [("git.test", "POST", "/project/git-upload-pack"), ("git.test", "POST", "/project/git-receive-pack")],
    ),
    "go": (
        "GOPROXY=https://go.test GOSUMDB=off $GO mod download lab.test/app lab.test/Library"
        " && cat ~/go/pkg/mod/lab.test/*ibrary@v1.0.0/source.go",
        modules.LIBRARY_SOURCE,
        [("go.test", "GET", "/lab.test/app/@v/v1.0.0.zip")],
    ),
    "cargo": (
        "CARGO_REGISTRIES_LAB_INDEX=sparse+https://cargo.test/index/ PATH=$RUST/bin:$PATH cargo fetch"
        " && tar -xzOf ~/.cargo/registry/cache/*/lab-library-1.0.0.crate lab-library-1.0.0/src/lib.rs",
        crates.LIBRARY_SOURCE,
        [
            ("cargo.test", "GET", "/index/la/b-/lab-app"),
            ("cargo.test", "GET", "/crates/lab-app/1.0.0/download"),
        ],
    ),
    "java": (
        "java -Xmx128m -XX:TieredStopAtLevel=1 Fetch.java",
        "hello\n",
        [("origin.test", "GET", "/java")],
    ),
    "ssh": (
        "ssh -oBatchMode=yes -oUserKnownHostsFile=known_hosts -i user_key agent@raw.test 'echo $USER'",
        "agent\n",
        [],
    ),
}


def output_of(*argv):
    return subprocess.check_output(argv, text=True).strip()


def real_uv():
    """The program itself, not a version manager's script."""
    for directory in os.get_exec_path():
        path = Path(directory, "uv")
        if path.is_file() and path.read_bytes()[:4] == b"\x7fELF":
            return path.resolve()
    return Path(output_of("pyenv", "which", "uv"))


def toolchain_flags():
    """Tools may live in a home directory, which a cell does not see."""
    uv, go, rust = real_uv(), output_of("go", "env", "GOROOT"), output_of("rustc", "--print", "sysroot")
    node = Path(shutil.which("node")).resolve().parents[1]
    homes = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, uv, go, rust, node)}
    variables = {"PYTHON": sys.executable, "UV": uv, "GO": f"{go}/bin/go", "RUST": rust}
    return [
        *(f"--ro={path}" for path in homes if not path.is_relative_to("/usr")),
        *(f"--env={name}={value}" for name, value in variables.items()),
    ]


@pytest.mark.needs("uv", "npm", "node", "git", "go", "cargo", "rustc", "javac")
@pytest.mark.usefixtures("npm_registry", "go_proxy", "cargo_registry")
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "runtime", ["gvisor", "namespace", "namespace-user"], indirect=True
)  # the host's tools
def test_tools_work_with_no_proxy_settings(cell, runtime, git_origin, python_index, sshd):
    git_origin.create("project")
    keys = {f"ssh/{name}": (sshd.directory / name).read_text() for name in ("user_key", "known_hosts")}
    workspace = cell.directory(FILES | keys)
    (workspace / "ssh/user_key").chmod(0o600)
    script = "env > env\n" + "".join(
        f"(mkdir -p {tool} && cd {tool} && sh -c {shlex.quote(command)}; echo $? > ../{tool}.status)"
        f" > {tool}.out 2> {tool}.err &\n"
        for tool, (command, _, _) in TOOLS.items()
    )
    flags = ["--workspace", workspace, *toolchain_flags()]
    done = cell("sh", "-c", script + "wait", policy=POLICY, flags=flags, timeout=300)

    assert done.returncode == 0, done.stderr
    assert "proxy" not in (workspace / "env").read_text().lower()
    left = {path.name: path.read_text() for path in workspace.iterdir() if path.is_file()}
    failures = [f"{tool}: {left[f'{tool}.err']}" for tool in TOOLS if left[f"{tool}.status"] != "0\n"]
    assert not failures, "\n".join([*failures, done.stderr])
    for tool, (_, printed, requests) in TOOLS.items():
        assert left[f"{tool}.out"] == printed, tool
        for host, method, path in requests:
            request = done.events(kind="request", verdict="allow", host=host, method=method, path=path)
            assert request, (tool, path)
            assert done.events(kind="end", id=request[0]["id"], status=200), (tool, path)
    assert git_origin.read("project", "main:README") == b"new\n"
    askers = [one.header("user-agent") for one in python_index.requests if one.path == "/simple/lab-app/"]
    assert sorted(asker.partition("/")[0] for asker in askers) == ["pip", "uv"]
    assert len(done.events(kind="request", verdict="allow", path="/simple/lab-app/")) == 2
    assert done.events(kind="connect", verdict="allow", host="raw.test", port=22, handling="raw")
    assert done.events(verdict="deny") == []
