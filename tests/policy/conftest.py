import pytest

from outgate.base.errors import OutgateError
from outgate.policy.loader import parse_policy


@pytest.fixture
def load_error():
    """The message for a policy whose text follows `version: 1`."""

    def message(text):
        with pytest.raises(OutgateError) as caught:
            parse_policy("version: 1\n" + text, "p.yaml")
        assert str(caught.value).isprintable()
        return str(caught.value)

    return message
