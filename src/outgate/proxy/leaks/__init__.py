"""The leak guard on inspected requests: their heads, bodies and WebSocket messages."""
