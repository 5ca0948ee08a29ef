"""`serve --addon`: runs the operator's mitmproxy addons on inspected requests.

The addons run in a child process, so a hook cannot stall the gateway's loop, and they hold no secret.

    files.py       reads the addons' files at the start
    hooks.py       the pipeline's step: asks the child, and validates and applies what comes back
    process.py     starts the child, and replaces one that has hung or died
    protocol.py    the messages between the two processes
    host.py        the child's main loop
    loader.py      in the child: loads the addons and calls their hooks
    flows.py       in the child: turns the gateway's messages into mitmproxy's `HTTPFlow`, and back
"""
