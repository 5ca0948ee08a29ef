"""The addons of `serve --addon`."""

from outgate.base.capacity import Caps
from outgate.proxy.addons import files, process, protocol
from outgate.proxy.timeouts import Timeouts
from tests.limits.rows import elsewhere, tried, untried

HOOKS = "proxy/addons/test_hooks.py::"


@tried("an addon's file", files.MAX_SOURCE, says="larger than 1 MiB")
def _(size, tmp_path):
    (tmp_path / "addon.py").write_bytes(b"#" * size)
    files.read_addons([tmp_path / "addon.py"])


untried("the loading of addons", process.START_SECONDS)
elsewhere(
    "the addons' hooks on one head or body",
    Timeouts.addon,
    test=HOOKS + "test_a_hook_that_hangs_or_blocks_is_a_denial_and_the_gateway_goes_on",
)
elsewhere("a body held for an addon", Caps.addon_body, test=HOOKS + "test_a_body_past_the_cap_fails_closed")
untried("an addon's log record", protocol.LONGEST_LOG)
