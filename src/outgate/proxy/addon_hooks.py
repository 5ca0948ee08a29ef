"""What the pipeline expects of the operator's addons (`serve --addon`). Without addons none of this runs.

A hook that raises is a denial, and so is one that outlasts the decision timeout. To refuse a request or to
answer it locally, a hook raises a `Refusal`; one that has a `response` sends exactly that to the client.
"""

from typing import Protocol

from outgate.proxy.context import AddonHooks, RequestContext


class Addons(Protocol):
    def begin(self, ctx: RequestContext) -> AddonHooks:
        """Return the hooks for a request that has been identified and normalised."""
