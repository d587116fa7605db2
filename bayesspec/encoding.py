"""Decode the bytes of a spec or a table."""


def decode_bytes(content: bytes) -> tuple[str, str]:
    """Return `content` as text, and the name of its detected encoding."""
    # ASCII is unambiguous, which spares a small run the import of ftfy.
    if content.isascii():
        return content.decode(), "utf-8"
    import ftfy

    return ftfy.guess_bytes(content)
