import codecs

import pytest

from affectloop.core.io.text_decoding import decode_text

TEXTS = ["é", "Tür.jpg\r\n", "a;b\rñ;€5 “x”\r", "µM\t°\n", "ÄÖÜ,ß,¿¡§±\n", "a,1\n" * 100_000 + "é\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_is_decoded_for_each_length_and_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_big_endian_utf16_is_decoded():
    assert decode_text(codecs.BOM_UTF16_BE + "花.png".encode("utf-16-be")) == "花.png"


def test_empty_content_is_decoded_without_log_message(caplog):
    assert decode_text(b"") == ""
    assert not caplog.records
