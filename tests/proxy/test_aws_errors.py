import pytest
from botocore.parsers import create_parser

from outgate.policy.model import Reason
from outgate.proxy import denial
from outgate.proxy.denial import Refusal

REFUSAL = Refusal.because(Reason.REQUEST_NOT_ALLOWED, "No </Message> & {é}.")
FORM = (b"Content-Type", b"application/x-www-form-urlencoded; charset=utf-8")


@pytest.mark.parametrize(
    ("service", "protocol", "fields"),
    [
        (b"s3", "rest-xml", [FORM]),
        (b"route53", "rest-xml", []),
        (b"sts", "query", [FORM]),
        (b"ec2", "ec2", [FORM]),
        (b"dynamodb", "json", []),
        (b"bedrock", "rest-json", []),
        (b"monitoring", "smithy-rpc-v2-cbor", [(b"smithy-protocol", b"rpc-v2-cbor")]),
    ],
)
def test_botocore_reads_a_refusal_in_each_protocol(service, protocol, fields):
    signed = b"AWS4-HMAC-SHA256 Credential=ID/20300102/us-east-1/%s/aws4_request, Signature=0" % service
    status, _, body = denial.aws_reply(((b"Authorization", signed), *fields), REFUSAL)
    error = create_parser(protocol).parse({"status_code": status, "headers": {}, "body": body}, None)["Error"]
    assert (status, error["Code"]) == (403, "request_not_allowed")
    assert error["Message"] == "Refused by the egress gateway: No </Message> & {é}."


def test_other_clients_get_the_problem():
    assert denial.aws_reply(((b"Authorization", b"Bearer x"), FORM), REFUSAL) is None
