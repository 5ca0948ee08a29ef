import pytest

from outgate.proxy.redirects import Place, places


@pytest.mark.parametrize(
    "location",
    [
        "",
        "/",
        "/a//b",
        "next",
        "../up",
        "?to=//a.test",
        "#//a.test",
        "/http://a.test",
        "a.test/x",
        "日本/語",
        "mailto:a@b.test",
    ],
)
def test_a_reference_that_names_no_host(location):
    assert places(location, "https") == set()


@pytest.mark.parametrize(
    "location",
    [
        "http://a.test",
        "HTTP://a.test?x=@b.test",
        "http://a.test#@b.test",
        "http://a.test:/",
        "//a.test/",
        "///a.test",
        "\\\\a.test",
        "/\\a.test",
        "/\t/a.te\nst",
        "http:a.test",
        "http:/a.test",
        "http:\\\\\\a.test",
        " \x01http://a.test \x01",
        "\xa0\ufeffhttp://a.test",
        "http://user:p@ss@a.test/",
        "http://%61.test/",
        "ws://a.test",
    ],
    ids=ascii,
)
def test_the_spellings_of_one_host(location):
    assert places(location, "http") == {Place("a.test", 80, True)}


def test_a_backslash_has_two_interpretations():
    assert {place.authority for place in places("http://a.test\\@b.test/", "http")} == {"a.test", "b.test"}


def test_the_default_port_follows_the_scheme():
    assert places("//a.test", "https") == places("https://a.test", "http") == {Place("a.test", 443, True)}


def test_an_applications_own_scheme_is_not_the_web():
    assert places("app://signed in?code=1", "https") == {Place("signed in", 443, False)}


def test_a_scheme_with_a_dot_may_be_a_host():
    assert places("a.localhost:81/x", "https") == {Place("a.localhost:81", 80, True)}
    assert places("com.example.app:/signed-in", "https") == {Place("com.example.app", 80, False)}


def test_a_run_of_spaces_does_not_stall_the_gateway():
    """At this length, work that grows with its square would take hours."""
    assert places("/a" + " " * 2_000_000 + "b", "http") == set()
