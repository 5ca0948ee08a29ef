import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.base.units import MAX_AMOUNT, parse_count, parse_duration, parse_size, size_text
from outgate.config import load_config
from outgate.policy.limits import Measure, parse_limit
from tests.policy.asking import seeded


def test_durations():
    wanted = {"90s": 90, " 15 Min ": 900, "1.5h": 5400, "1h 30m": 5400, "250ms": 0.25, "2w": 1209600, "0s": 0}
    assert {text: parse_duration(text) for text in wanted} == wanted


@pytest.mark.parametrize("text", ["", "15", "-1s", "1e3s", "nan", "1mo", "1,5h", "١s", "9" * 5000, "99999d"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="; write"):
        parse_duration(text)


def test_sizes():
    wanted = {"1MB": 10**6, "1MiB": 2**20, "1.5 GiB": 3 * 2**29, "2gb": 2 * 10**9, "1_000KB": 10**6, "7B": 7}
    assert {text: parse_size(text) for text in wanted} == wanted
    assert [size_text(size) for size in (0, 1025, 2**31, 5 * 10**8)] == ["0B", "1025B", "2GiB", "500MB"]


@seeded
@given(st.integers(0, MAX_AMOUNT))
def test_a_size_survives_its_text(size):
    assert parse_size(size_text(size)) == size


@pytest.mark.parametrize("text", ["1500", "1,500", "1_500"])
def test_a_count_is_the_same_in_a_policy_and_a_config(text, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"version: 1\ncaps:\n  sessions: {text}\n")
    assert parse_count(text) == 1500
    assert parse_limit(Measure.REQUESTS, f"{text}/min").amount == 1500
    assert load_config(config).caps.sessions == 1500


@pytest.mark.parametrize(
    "text", ["1,5", "1.500", "0,500", "15,00", "1,5000", ",500", "1 500", "1k", "-1", "١"]
)
def test_an_ambiguous_count_is_refused(text):
    with pytest.raises(ValueError, match="; write"):
        parse_count(text)


def test_a_number_needs_its_unit_unless_the_setting_implies_one():
    assert [parse_duration(text, bare_seconds=True) for text in ("90", "0.5", "2m")] == [90, 0.5, 120]
    assert [parse_size(text, bare_bytes=True) for text in ("8,192", "8KiB")] == [8192, 8192]
    for text in ("8192", "1,500MB"):
        with pytest.raises(ValueError, match="unit"):
            parse_size(text)
