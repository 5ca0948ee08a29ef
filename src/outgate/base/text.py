"""Text from a client, made safe to show."""


def printable(text: str) -> str:
    """Spell out whatever could move the cursor, start an escape sequence, reorder the line or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def destination(host: object, port: object) -> str:
    if port is None:
        return str(host)
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
