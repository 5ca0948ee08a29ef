"""Finds the registries of tools that can print their effective settings: npm, go, apt, conda and git."""

import json
import re

from outgate.authoring.registries.survey import Survey, ask, installed

_REDIRECTS = (
    "Downloads may be sent elsewhere, which cannot be known offline: `outgate policy learn` finds it."
)


def npm(survey: Survey) -> None:
    # Not --json, which leaves out a registry whose URL has a password. Overridden lines start with a ";".
    listed = ask("npm", "config", "list", "--long")
    for key, url in re.findall(r'^((?:@[^/:\s]+:)?registry) = "([^"]*)"', listed, re.MULTILINE):
        survey.add(url, f"npm's {key}")
    survey.notes.append(_REDIRECTS)


def go(survey: Survey) -> None:
    settings = json.loads(ask("go", "env", "-json", "GOPROXY", "GOSUMDB", "GONOPROXY"))
    proxies = [entry.strip() for entry in re.split("[,|]", settings["GOPROXY"])]
    for proxy in proxies:
        if proxy not in ("", "direct", "off"):
            survey.add(_with_scheme(proxy), "GOPROXY")
    if settings["GOSUMDB"] not in ("", "off"):
        key, *url = settings["GOSUMDB"].split()  # NAME[+KEY] [URL]
        survey.add(_with_scheme(url[0] if url else key.partition("+")[0]), "GOSUMDB")
    if "direct" in proxies or settings["GONOPROXY"]:
        survey.notes.append("Modules that go fetches without the proxy need the preset git or github-read.")
    survey.notes.append(_REDIRECTS)


def _with_scheme(url: str) -> str:
    return url if "://" in url or url.startswith("/") else f"https://{url}"


def apt(survey: Survey) -> None:
    listed = ask("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for url in dict.fromkeys(listed.split()):
        survey.add(url, "a source of apt")
    survey.notes.append(_REDIRECTS)


def conda(survey: Survey) -> None:
    program = installed("conda", "mamba", "micromamba")
    for url in json.loads(ask(program, "info", "--json"))["channels"]:
        survey.add(url, f"a channel of {program}", cut=r"/[^/]+/?$")  # each ends in a platform
    survey.notes.append(_REDIRECTS)


def git(survey: Survey) -> None:
    for name, url in re.findall(r"^(\S+)\t(\S+) \(fetch\)", ask("git", "remote", "-v"), re.MULTILINE):
        survey.add(url if "://" in url or ":" not in url else "ssh://", f"git's remote {name}")
