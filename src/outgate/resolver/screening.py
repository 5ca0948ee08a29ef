"""The leak guard as the resolver and the dialer see it. It stops DNS exfiltration of credentials."""

from typing import Protocol

from outgate.policy.decision import Decision
from outgate.sessions.session import Session


class NameLeakCheck(Protocol):
    @property
    def current(self) -> bool:
        """Whether the guard has loaded every secret value that it can. If not, await `refresh` first."""

    @property
    def edition(self) -> object:
        """A version token. While it is the same object, a given name gets the same result."""

    async def refresh(self) -> None: ...

    def judge(self, session: Session, name: str, where: str) -> Decision | None:
        """Raise a finding for each credential in the name, and return the denial if there is one."""
