"""What the resolver and the dialer ask the leak guard before a name can reach a name server."""

from typing import Protocol

from outgate.policy.decision import Decision
from outgate.sessions.session import Session


class NameScreen(Protocol):
    @property
    def current(self) -> bool:
        """Whether it knows all the values that it can. If not, await `refresh` first."""

    @property
    def edition(self) -> object:
        """While this is the same object, so is what it finds in a name."""

    async def refresh(self) -> None: ...

    def judge(self, session: Session, name: str, where: str) -> Decision | None:
        """Raise a finding for each credential in the name, and return the refusal if there is one."""
