"""Decoding the text files that spreadsheets and editors save."""

import logging

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of undecodable characters in an empty file


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark (Excel's "Unicode text") or Windows-1252 (Excel's "CSV").

    The byte order mark is removed, and line endings are unchanged. Binary content gives arbitrary text, not an error.
    """
    from bs4.dammit import UnicodeDammit  # imported here because most processes decode no file

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
