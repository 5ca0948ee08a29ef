"""One made-up token of each format. They are put together here, so that no scanner finds one in this file."""

import random
from string import ascii_letters, ascii_uppercase, digits

_random = random.Random(1)


def _some(count, alphabet=ascii_letters + digits):
    return "".join(_random.choices(alphabet, k=count))


_KEY_LINE = "-----{} OPENSSH PRIVATE KEY-----\n"

TOKENS = {
    "github_token": "ghp_" + _some(36),
    "gitlab_token": "glpat-" + _some(20),
    "aws_access_key": "AKIA" + _some(16, ascii_uppercase + "234567"),
    "anthropic_key": "sk-ant-api03-" + _some(93) + "AA",
    "openai_key": "sk-proj-" + _some(74) + "T3BlbkFJ" + _some(74),
    "google_api_key": "AIzaSy" + _some(33),
    "slack_token": f"xoxb-{_some(12, digits)}-{_some(13, digits)}-{_some(24)}",
    "stripe_key": "sk_live_" + _some(24),
    "npm_token": "npm_" + _some(36),
    "pypi_token": "pypi-AgE" + _some(150),
    "hugging_face_token": "hf_" + _some(34, ascii_letters),
    "private_key": _KEY_LINE.format("BEGIN") + f"{_some(70)}\n" * 5 + _KEY_LINE.format("END"),
}
