"""A request that botocore signed with placeholders must come out as botocore would sign it with the key."""

import datetime
import hashlib
import logging
import subprocess
import sys

import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from outgate.secrets.definitions import SigV4
from outgate.secrets.sigv4 import Unsignable, sign, signing_parameters
from outgate.secrets.sources import Value

VALUE = Value("the-secret-key", "THEKEYID", "the-session-token")
HOST = ((b"Host", b"aws.test"),)
TRAILER = {"checksum": {"request_algorithm": {"in": "trailer"}}}


@pytest.fixture(autouse=True)
def one_moment(monkeypatch):
    monkeypatch.setattr(auth, "get_current_datetime", lambda: datetime.datetime(2030, 1, 2, 3, 4, 5))


def by_botocore(credentials, service, target, context):
    headers = {"Host": "aws.test", "Range": "bytes=1-2", "X-Amz-Meta-A": "b  c", "User-Agent": "x"}
    request = AWSRequest("PUT", f"https://aws.test{target}", headers, b"body")
    request.context.update(context)
    (auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth)(credentials, service, "eu-west-1").add_auth(
        request
    )
    return tuple((name.encode(), value.encode()) for name, value in request.headers.items())


def signed(form, target, fields):
    terms = signing_parameters(form, target, fields)
    digest = hashlib.sha256(b"body").hexdigest() if terms.needs_body else None
    return sign(terms, VALUE, "PUT", target, fields, digest)


@pytest.mark.parametrize(
    ("service", "target", "context"),
    [
        ("s3", "/bucket/a%20b//../c%2Bd~?uploads&b=%2F&a=1", {}),
        ("s3", "/bucket/key", TRAILER),
        ("lambda", "/functions/arn%3Aaws%3Ax/../y//z?Qualifier=%24LATEST", {}),
        ("lambda", "/", {"payload_signing_enabled": False}),
    ],
)
def test_it_signs_again_as_botocore_would(service, target, context):
    theirs = by_botocore(Credentials("placeholder", "placeholder", "placeholder"), service, target, context)
    wanted = by_botocore(Credentials("THEKEYID", VALUE.text, VALUE.session_token), service, target, context)
    made = signed(SigV4(), target.encode(), theirs)
    assert (made.target, sorted(made.fields)) == (target.encode(), sorted(wanted))


def test_the_definition_fixes_service_and_region():
    theirs = by_botocore(Credentials("placeholder", "placeholder"), "iam", "/", {})
    assert (
        b"/us-east-2/sqs/" in dict(signed(SigV4("sqs", "us-east-2"), b"/", theirs).fields)[b"Authorization"]
    )


def test_a_loosely_encoded_url_is_signed_as_aws_reads_it():
    form = SigV4("s3", "us-east-1")
    loose, strict = (
        signed(form, url, HOST) for url in (b"/b/a:b?prefix=x/y+z", b"/b/a%3Ab?prefix=x%2Fy%20z")
    )
    assert loose.signature == strict.signature and loose.target == b"/b/a:b?prefix=x/y+z"
    assert dict(loose.fields)[b"X-Amz-Content-SHA256"] == b"UNSIGNED-PAYLOAD"


def test_a_presigned_url_is_signed_in_its_header_instead():
    url = b"/b/k?X-Amz-Credential=p%2F20300102%2Feu-west-1%2Fs3%2Faws4_request&versionId=1&X-Amz-Signature=0"
    made = signed(SigV4(), url, HOST)
    assert made.target == b"/b/k?versionId=1" and b"/eu-west-1/s3/" in dict(made.fields)[b"Authorization"]


@pytest.mark.parametrize(
    ("form", "field", "why"),
    [
        (SigV4("s3"), (b"Accept", b"*/*"), "no service and region"),
        (
            SigV4("s3", "r"),
            (b"x-amz-content-sha256", b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD"),
            "chunk by chunk",
        ),
        (SigV4("s3", "r"), (b"x-amz-content-sha256", b"nonsense"), "not a digest"),
        (SigV4("s3", "r"), (b"x-amz-meta-a", b"\xff"), "not UTF-8"),
    ],
)
def test_what_cannot_be_signed(form, field, why):
    with pytest.raises(Unsignable, match=why):
        signed(form, b"/", (*HOST, field))


def test_the_session_token_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    signed(SigV4("s3", "us-east-1"), b"/", HOST)
    assert VALUE.session_token not in caplog.text


def test_no_credential_chain_is_loaded():
    program = """
import sys
from outgate.secrets.sigv4 import *
fields = ((b"Host", b"aws.test"),)
sign(signing_parameters(SigV4("s3", "r"), b"/", fields), Value("secret-key", "ID"), "GET", b"/", fields, None)
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "botocore.auth" in loaded and not loaded & {"botocore.credentials", "botocore.session"}
