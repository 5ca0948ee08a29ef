"""Makes text from a client safe to show in a terminal or a log."""


def printable(text: str) -> str:
    """Escape every character that could move the cursor, start an escape sequence, reorder the line or
    hide.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def destination(host: object, port: object) -> str:
    if port is None:
        return str(host)
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
