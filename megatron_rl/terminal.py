"""Text for a terminal. A row, a response or a server's reply must not be able to steer it, or show a password."""

import re

# Control characters other than tab and line feed, those that reverse the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out each character that a terminal would obey or could not encode, as Python does in a string."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def without_passwords(text: str) -> str:
    """Hide what stands between `://` and `@`, even if it has characters that a URL should have escaped."""
    return re.sub(r"://(?:(?!://)\S)*@|://[^\s/:@\[]*:(?!\d+\b)(?:(?!://)[^\n@])*@", "://***@", text)
