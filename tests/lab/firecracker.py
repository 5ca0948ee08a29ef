"""Whether this host can run Firecracker cells. Where it cannot, their test cases are not made at all."""

import functools
import sys

from tests.lab import seal
from tests.lab.vm_image import image_path


@functools.cache
def available():
    if sys.platform != "linux" or not seal.is_real_root():
        return False
    from outgate.runtime.vm.backend import MicroVm

    return MicroVm("firecracker", image_path(), None, may_emulate=False).unavailable() is None
