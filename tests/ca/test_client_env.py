import subprocess
import sys

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.ca.client_env import client_environment, keep_java_options, trust_files


def test_every_tools_ca_variable_names_the_bundle(tmp_path):
    variables = client_environment(StateDir(tmp_path), "http://127.0.0.1:8080")
    (bundle,) = tmp_path.glob("trust/*/ca-bundle.pem")
    assert {name for name, value in variables.items() if value == str(bundle)} == {
        *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
        *("NODE_EXTRA_CA_CERTS", "npm_config_cafile", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
        "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    }
    assert variables["NODE_USE_ENV_PROXY"] == "1"


def test_a_process_with_other_system_roots_leaves_the_bundle_alone(tmp_path, monkeypatch):
    state, other = StateDir(tmp_path / "state"), StateDir(tmp_path / "other")
    files = trust_files(state)
    before = [(path.stat().st_ino, path.read_bytes()) for path in files]
    assert trust_files(state) == files
    trust_files(other)
    monkeypatch.setenv("SSL_CERT_FILE", str(other.path / "ca.pem"))
    theirs, _ = trust_files(state)
    assert (other.path / "ca.pem").read_bytes() in theirs.read_bytes()
    assert [(path.stat().st_ino, path.read_bytes()) for path in files] == before


def test_credentials_stay_out_of_the_options_that_a_jvm_prints(tmp_path):
    variables = client_environment(StateDir(tmp_path), "http://me:hunter2@[::1]:81")
    assert variables["https_proxy"] == "http://me:hunter2@[::1]:81"
    assert "-Dhttps.proxyHost=::1 -Dhttps.proxyPort=81" in variables["JAVA_TOOL_OPTIONS"]
    assert "hunter2" not in variables["JAVA_TOOL_OPTIONS"]


@pytest.mark.parametrize(
    "url",
    ["", "http://a", "ftp://a:1", "http://a:0", "http://a:x", "http://[:1", "http://a:1/b", "http://a\n:1"],
)
def test_a_bad_proxy_url_is_refused_before_anything_is_written(tmp_path, url):
    with pytest.raises(OutgateError, match="http://HOST:PORT"):
        client_environment(StateDir(tmp_path), url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("existing", "merged"),
    [("-Xmx1g -Da=old", "-Xmx1g -Da=new"), (r"-Db=\d#", r"'-Db=\d#' -Da=new"), ("-Db='", "-Da=new")],
)
def test_the_users_java_options_are_kept(existing, merged):
    assert keep_java_options("-Da=new", existing) == merged


def test_it_does_not_import_mitmproxy():
    check = "import sys, outgate.ca.client_env; sys.exit('mitmproxy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
