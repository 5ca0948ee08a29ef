"""Builds the plan that tells the guest's init about a launch."""

import resource

from outgate.runtime.backend import Launch
from outgate.runtime.backends import seccomp
from outgate.runtime.backends.syscalls import PRIVILEGES
from outgate.runtime.files.variables import STANDARD_PATH
from outgate.runtime.network import rules
from outgate.runtime.rootfs import scratch_bytes
from outgate.runtime.vm import sizes
from outgate.runtime.vm.guest.plan import Plan
from outgate.runtime.vm.host_agent import hand_over_terminal, stream_numbers
from outgate.runtime.vm.image.directory import VmImage
from outgate.runtime.vm.layout import Layout, top_of_changes

_MOST_DESCRIPTORS = 1 << 20


def make_plan(launch: Launch, image: VmImage, layout: Layout, channel: str) -> Plan:
    """Return the plan. The size of the rootfs disk is filled in once that disk is made."""
    spec = launch.spec
    soft, hard = (min(each, _MOST_DESCRIPTORS) for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    return {
        "channel": channel,
        "network": {
            "address": rules.CELL_ADDRESS.packed,
            "gateway": rules.GATEWAY_ADDRESS.packed,
            "gateway_mac": bytes.fromhex(rules.GATEWAY_MAC.replace(":", "")),
            "address_v6": rules.CELL_ADDRESS_V6.packed,
            "gateway_v6": rules.GATEWAY_ADDRESS_V6.packed,
            "relays": [(each.relay, each.cell) for each in spec.published],
        },
        "files": {
            "rootfs_bytes": 0,
            "root_type": None if spec.files.root else image.root_type,
            "mounts": list(layout.mounts.items()),
            "pins": layout.pins,
            "shm_bytes": scratch_bytes(spec),
            "workspace": launch.rootfs.cwd,
            "top": top_of_changes(launch),
            "wanted": _wanted(launch),
        },
        "command": {
            "argv": list(spec.command),
            "env": _environment(launch, image),
            "uid": spec.user.uid,
            "gid": spec.user.gid,
            "memory_bytes": sizes.command_memory(spec.resources),
            "processes": spec.resources.processes,
            "descriptors": (soft, hard),
            "seccomp": seccomp.build(PRIVILEGES),
        },
        "streams": stream_numbers(launch),
        "terminal": hand_over_terminal(launch),
    }


def _wanted(launch: Launch) -> list[str]:
    files = launch.spec.files
    if files.copies:
        return ["/".join(path.parts) for path in files.copies.outputs + files.copies.output_directories]
    if files.read_write:
        return [str(path).removeprefix("/") for path in files.shared]
    return [""] if files.workspace else []


def _environment(launch: Launch, image: VmImage) -> dict[str, str]:
    """Return the command's environment, with the image's PATH in place of the standard one."""
    own = {} if launch.spec.files.root else image.env
    env = {**own, **launch.rootfs.env}
    if "PATH" in own:
        shown = (each for each in launch.rootfs.env["PATH"].split(":") if each not in STANDARD_PATH)
        env["PATH"] = ":".join([*shown, own["PATH"]])
    return {**env, **launch.spec.env}
