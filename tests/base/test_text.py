# ruff: noqa: RUF001
import pytest

from oarlock.base.errors import FileFormatError
from oarlock.base.text import as_utf8, decode_text

WESTERN = "plain\r\ncafé “fine”…\nein „Gruß“ für 5 €"
CYRILLIC = "привет"
ANY = f"{WESTERN}\n{CYRILLIC} 日本語 🙂"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SAVED = {
    "empty": (b"", ""),
    "one byte": (b"a", "a"),
    "utf-8": (ANY.encode(), ANY),
    **{f"{name} marked": (("\ufeff" + ANY).encode(name), ANY) for name in MARKED},
}


def decode_stream(*arguments, **options):
    return map(bytes.decode, as_utf8(*arguments, **options))


def cut(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


@pytest.mark.parametrize(("content", "text"), SAVED.values(), ids=SAVED)
def test_text_is_the_same_however_it_is_saved_or_cut(content, text):
    assert decode_text(content, "f") == text
    for size in range(1, 9):
        assert "".join(decode_stream(cut(content, size), "f")) == text


CODE_PAGES = {
    "cp1252": WESTERN,
    "cp1251": "город,n\nМосква,1\n",
    "cp1253": "Καλημέρα κόσμε",
    "cp932": "これは日本語です",
    "cp949": "서울은 대한민국의 수도이다.\n",
    "gb18030": "北京是中国的首都。\n",
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
@pytest.mark.parametrize("before", ["", "plain text\n" * 9000], ids=["early", "late"])
def test_a_code_page_is_read_and_named(encoding, before):
    text = before + CODE_PAGES[encoding] * (20 if before else 1)
    for size in (7, 5000, 10**6):
        with pytest.warns(UserWarning, match=f"f is not Unicode, and is read as {encoding} "):
            assert "".join(decode_stream(cut(text.encode(encoding), size), "f")) == text


@pytest.mark.parametrize("word", ["café", "José", "naïve", "£3", "20°C", "m²", "à", "Ça", "été"])
def test_a_lone_western_word_among_others_is_not_taken_for_another_script(word):
    text = f"item,price\nlemon tea,2\n{word},1\n"
    assert decode_text(text.encode("cp1252"), "f", warn=False) == text


@pytest.mark.parametrize(
    ("encoding", "header"),
    [
        ("cp1252", "id;Größe;label"),
        ("cp1252", "time;Temp °C;durée"),
        ("cp1251", "город;цена;Москва"),
        ("cp1253", "πόλη;τιμή;Αθήνα"),
        ("cp949", "서울;부산;가격"),
        ("gb18030", "北京;上海;价格"),
        ("utf-16", "さくら;🙂;x"),
        ("utf-16-be", "a;b;c"),
    ],
)
def test_the_numbers_of_a_table_do_not_drown_its_header(encoding, header):
    text = header + "".join(f"\n{n};{n * 7 % 100},5;{n % 2}" for n in range(3000))
    assert decode_text(text.encode(encoding), "f", warn=False) == text


def test_whatever_is_made_of_a_single_word_is_named():
    with pytest.warns(UserWarning, match=r"is read as (\S+) by a guess.*encoding=") as caught:
        text = "".join(decode_stream([b"caf\xe9"], "f", remedy="Pass encoding=."))
    assert text == b"caf\xe9".decode(str(caught[0].message).split()[8])


@pytest.mark.parametrize(("encoding", "city"), [("cp1250", "Łódź"), ("cp1254", "Iğdır")])
def test_a_wrong_guess_shows_its_result(encoding, city):
    garbled = city.encode(encoding).decode("cp1252")
    with pytest.warns(UserWarning, match=f"which gives '{garbled}'"):
        decode_text(f"city,n\n{city},1\n{city},2\n".encode(encoding), "f")


REFUSED = {
    "cut utf-8": ("é\né".encode()[:-1], "line 2: byte 0xC3 is not valid utf-8"),
    "cut utf-16": ("a\nb".encode("utf-16")[:-1], "line 2: .* not valid utf-16"),
    "a late stray byte": ("é\n".encode() * 30_000 + b"\xe9\n", "line 30001: byte 0xE9"),
    "binary": (bytes(range(256)), "line 1: found byte 0x00, and this is a binary file"),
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
