"""The traffic profile: the usual traffic of each policy, and the file that stores it.

Commands, metrics and the file's name call it `baseline`. Learning and drift detection share the measures
defined here.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson

from outgate.audit.events import Event
from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir, write_atomically

log = logging.getLogger(__name__)

VERSION = 1
RATE_SECONDS = 60
UPLOAD_SECONDS = 3600
_NUMBERS = ("sessions", "requests_per_minute", "upload_bytes_per_hour")


@dataclass(frozen=True, slots=True)
class PolicyProfile:
    sessions: int
    requests_per_minute: int
    upload_bytes_per_hour: int
    destinations: frozenset[str] | None  # HOST:PORT; None if there were too many to track

    def as_json(self) -> dict[str, object]:
        destinations = None if self.destinations is None else sorted(self.destinations)
        return {name: getattr(self, name) for name in _NUMBERS} | {"destinations": destinations}


type TrafficProfile = Mapping[str, PolicyProfile]  # by policy name


def is_transfer(event: Event) -> bool:
    """Return whether a decision or `end` event belongs to a request or a tunnel.

    An inspected connection does not count, since each of its requests has events of its own.
    """
    return "method" in event or event.get("handling", "inspect") != "inspect"


def profile_path(state: StateDir) -> Path:
    return state.path / "baseline.json"


def write_profile(path: Path, profile: TrafficProfile) -> None:
    document = {"version": VERSION, "policies": {name: usual.as_json() for name, usual in profile.items()}}
    try:
        write_atomically(path, orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    except OSError as error:
        raise OutgateError(
            f"The traffic profile {path} cannot be written ({error.strerror}); "
            "run this as the gateway's user."
        ) from error


class TrafficProfileFile:
    """Holds the traffic profile in force. An unusable file is reported once and changes nothing."""

    def __init__(self, path: Path) -> None:
        self.policies: TrafficProfile = {}
        self.usable = True
        self._path = path
        self._stamp: object = None

    def refresh(self) -> None:
        """Reload the file if it changed.

        This is thread-safe, because `policies` is replaced, never mutated.
        """
        try:
            status = self._path.stat()
            stamp = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
            if stamp != self._stamp:
                self._stamp, self.usable = stamp, True
                self.policies = _parse(self._path.read_bytes())
        except FileNotFoundError:
            self.policies, self._stamp, self.usable = {}, None, True
        except OSError as error:
            self._stamp = None  # so that the next refresh tries again
            self._ignore(f"cannot be read ({error.strerror})")
        except _OtherVersion:
            self._ignore(f"is not of version {VERSION}")
        except (ValueError, TypeError, KeyError, AttributeError):
            self._ignore("is damaged")

    def _ignore(self, cause: str) -> None:
        if self.usable:
            log.warning(
                "The traffic profile %s %s, so it is ignored; run `outgate audit baseline`.",
                self._path,
                cause,
            )
        self.usable = False


class _OtherVersion(Exception):
    pass


def _parse(content: bytes) -> TrafficProfile:
    document = orjson.loads(content)
    if document["version"] != VERSION:
        raise _OtherVersion
    return {name: _usual(entry) for name, entry in document["policies"].items()}


def _usual(entry: Event) -> PolicyProfile:
    sessions, requests, upload = numbers = [entry[name] for name in _NUMBERS]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError
    if (listed := entry["destinations"]) is None:
        return PolicyProfile(sessions, requests, upload, None)
    if type(listed) is not list or not all(type(one) is str for one in listed):
        raise ValueError
    return PolicyProfile(sessions, requests, upload, frozenset(listed))
