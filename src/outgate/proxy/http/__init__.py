"""HTTP/1, HTTP/2 and WebSocket: parsing, framing and streaming bodies. Nothing here decides."""
