"""The script for mitmproxy's `-s`; `outgate addon` prints its path.

Users keep that path in their service files, so the script must stay where it is.
It has a directory to itself because mitmproxy puts a script's directory first on `sys.path`.
"""

import os
import sys

try:
    from outgate.mitmproxy_addon.installing import install

    install()
except Exception as error:  # mitmproxy would log it, and might go on as an open proxy
    print(f"outgate: The addon cannot be loaded, so mitmproxy stops: {error}", file=sys.stderr, flush=True)
    os._exit(2)
