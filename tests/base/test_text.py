import pytest

from oarlock.base.errors import FileFormatError
from oarlock.base.text import decode_stream, decode_text

WESTERN = "plain\r\ncafé “fine”…\nein „Gruß“ für 5 €"
CYRILLIC = "привет"
ANY = f"{WESTERN}\n{CYRILLIC} 日本語 🙂"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SAVED = {
    "empty": (b"", ""),
    "one byte": (b"a", "a"),
    "utf-8": (ANY.encode(), ANY),
    "cp1252": (WESTERN.encode("cp1252"), WESTERN),
    "sharp s and a quote first": ("daß«".encode("cp1252"), "daß«"),
    **{f"{name} marked": (("\ufeff" + ANY).encode(name), ANY) for name in MARKED},
}


def cut(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


@pytest.mark.parametrize(("content", "text"), SAVED.values(), ids=SAVED)
def test_text_is_the_same_however_it_is_saved_or_cut(content, text):
    assert decode_text(content, "f") == text
    for size in range(1, 9):
        assert "".join(decode_stream(cut(content, size), "f")) == text


REFUSED = {
    "not in cp1252": (b"a\nb\n\x81", "line 3: byte 0x81 is not valid Windows-1252"),
    "cut utf-8": ("é\né".encode()[:-1], "line 2: byte 0xC3 is not valid UTF-8"),
    "cut utf-16": ("a\nb".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
    "utf-8 then cp1252": (b"\xc3\xa9\n\n\xe9\n", "line 3: byte 0xE9 is not valid UTF-8"),
    "cp1252 then utf-8": (b"\xe9\n\n\xc3\xa9\n", "line 3: 'é' looks like UTF-8"),
    "a mark that lies": (b"\xef\xbb\xbfa\r\xe9\r", "line 2: byte 0xE9 is not valid UTF-8"),
    "unmarked utf-16": ("abc".encode("utf-16-le"), "line 1: found a zero byte"),
    "cyrillic": (f"a\n{CYRILLIC}".encode("cp1251"), "line 2: this is not UTF-8"),
    "japanese": ("これは日本語です".encode("shift_jis"), "line 1: this is not UTF-8"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_would_be_garbled_is_refused_with_file_and_line(content, message):
    with pytest.raises(FileFormatError, match=f"net.txt, {message}.*Save it as UTF-8"):
        decode_text(content, "net.txt")
    with pytest.raises(FileFormatError, match=f"net.txt, {message}"):
        list(decode_stream(cut(content, 1), "net.txt"))


def test_a_given_encoding_is_obeyed():
    content = "привет\n".encode("cp1251")
    assert "".join(decode_stream(cut(content, 2), "f", "cp1251")) == "привет\n"
    with pytest.raises(FileFormatError, match="f, line 1"):
        list(decode_stream(["abc".encode("utf-16-le")], "f", "utf-16"))
