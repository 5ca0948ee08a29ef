"""Outgate as an addon of a stock mitmdump, mitmweb or mitmproxy.

No hook decides anything, since mitmproxy goes on after a hook fails and any addon can undo another's work.
A whole gateway runs in the process instead, and each connection that mitmproxy would open to an origin is a
socket pair to that gateway's proxy. So the policy judges what mitmproxy sends, after every addon and edit.
"""
