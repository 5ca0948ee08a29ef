"""What the pipeline expects of the operator's addons (`serve --addon`). Without addons none of this runs.

A hook that raises is a denial, and so is one that outlasts the decision timeout. To refuse a request or to
answer it locally, a hook raises a `Refusal`; one that has a `response` sends exactly that to the client.
"""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from outgate.proxy.context import RequestContext
    from outgate.proxy.denial import Refusal
    from outgate.proxy.http.messages import HttpResponse


class AddonHooks(Protocol):
    """The addons' hooks for one request."""

    async def on_request(self) -> None:
        """Run before the decision, so whatever this leaves in `ctx.request` is judged and sent.

        The request's `scheme` and `authority` are filled in. To send it elsewhere, change them and the Host
        header. `ctx.hold_body` reads the body, after which `ctx.replace_body` may replace it.
        """

    async def on_response(self, response: "HttpResponse") -> None:
        """Run after secrets were scrubbed, and before redirects are judged. Edit `response` in place.

        `ctx.hold_response` reads the scrubbed body, after which `ctx.replace_response` may replace it.
        """

    def on_end(self, problem: "Refusal | None") -> None:
        """Learn that the request is over, and what stopped it early. This must not raise."""


class Addons(Protocol):
    def begin(self, ctx: "RequestContext") -> AddonHooks:
        """Return the hooks for a request that has been identified and normalised."""
