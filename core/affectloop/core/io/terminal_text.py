"""Escaping of control characters, so that untrusted text cannot send commands to a terminal."""

import re

# C0, DEL, C1, the line separators, the bidirectional overrides, and the surrogates of undecodable file names.
_NON_ASCII_CONTROLS = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_CONTROL_PATTERN = re.compile(f"[\x00-\x1f{_NON_ASCII_CONTROLS}]")
_CONTROL_EXCEPT_LAYOUT_PATTERN = re.compile(f"[\x00-\x08\x0b-\x1f{_NON_ASCII_CONTROLS}]")
_JSON_CONTROL_PATTERN = re.compile(f"[{_NON_ASCII_CONTROLS}]")


def escape_control_characters(text: str, multiline: bool = False) -> str:
    """Replace each control character with its Python escape. If `multiline`, line feeds and tabs stay."""
    pattern = _CONTROL_EXCEPT_LAYOUT_PATTERN if multiline else _CONTROL_PATTERN
    return pattern.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_json_control_characters(content: bytes) -> bytes:
    """Return the same JSON value, with the control characters that JSON permits in strings escaped too."""
    escaped_text = _JSON_CONTROL_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", content.decode())
    return escaped_text.encode()
