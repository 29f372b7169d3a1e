import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from oarlock import FileFormatError, OarlockError, readers
from oarlock.base.passes import reading_pass

COLOURS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14


@pytest.fixture
def save(tmp_path):
    def write(name, image=COLOURS, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return write


def check(folder, expected, **options):
    reader = readers.image_folder(folder, **options)
    (sample,) = reader()
    assert reader.shape == np.shape(expected) and sample["pixel"].dtype == np.float32
    np.testing.assert_allclose(sample["pixel"], np.ravel(expected), atol=1e-6)


def test_classes_are_sorted_and_strays_skipped(tmp_path, save):
    for name in ("dog/1.PNG", "cat/b.bmp", "cat/a/1.png", ".cache/1.png", "__MACOSX/1.png"):
        save(name)
    for name in ("cat/._b.png", "cat/Thumbs.db", "README.txt"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    reader = readers.image_folder(tmp_path)
    assert reader.classes == ["cat", "dog"]
    assert reader.files == tuple(
        str(tmp_path / name) for name in ("cat/a/1.png", "cat/b.bmp", "dog/1.PNG")
    )
    assert [each["label"] for each in reader()] == [0, 0, 1]
    named = readers.image_folder(tmp_path, classes=["dog", "eel", "cat"])
    assert [each["label"] for each in named()] == [0, 2, 2]
    with pytest.raises(FileFormatError, match="dog has images, but is not in classes"):
        readers.image_folder(tmp_path, classes=["cat"])
    with pytest.raises(FileFormatError, match="dog has no sub-folder with images"):
        readers.image_folder(tmp_path / "dog")
    (tmp_path / "bee").mkdir()
    with pytest.raises(FileFormatError, match="bee has no images"):
        readers.image_folder(tmp_path)


def test_colour_and_grey(tmp_path, save):
    save("a/1.png")
    check(tmp_path, COLOURS.transpose(2, 0, 1) / 255)
    check(tmp_path, [COLOURS @ [0.299, 0.587, 0.114] / 255], mode="L")
    save("a/1.png", COLOURS[..., 0])
    check(tmp_path, [COLOURS[..., 0] / 255] * 3)
    save("a/1.png", np.array([[True, False]]))
    check(tmp_path, [[[1, 0]]], mode="L")


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, save, suffix):
    levels = np.uint16([[0, 300, 65535]])
    save(f"a/1.{suffix}", levels)
    check(tmp_path, [levels / 65535], mode="L")


def test_a_palette_and_its_clear_entry(tmp_path, save):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([255, 0, 51, 0, 0, 0])
    save("a/1.png", image)
    check(tmp_path, [[[1, 0]], [[0, 0]], [[0.2, 0]]])
    save("a/1.png", image, transparency=1)
    check(tmp_path, [[[1, 1]], [[0, 1]], [[0.2, 1]]])


def test_alpha_shows_the_background(tmp_path, save):
    save("a/1.png", np.uint8([[[255, 0, 0, 51]]]))
    check(tmp_path, [[[1]], [[0.8]], [[0.8]]])
    save("a/1.png", np.uint8([[[255, 51]]]))
    check(tmp_path, [[[0.2]]], mode="L", background=0)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_photo_is_turned_upright(tmp_path, save, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    save(f"a/1.{suffix}", exif=exif)
    check(tmp_path, np.rot90(COLOURS, -1).transpose(2, 0, 1) / 255)


def test_another_size_is_named_or_resized(tmp_path, save):
    save("a/1.png")
    save("a/2.png", np.full((8, 5), 51, np.uint8))
    with pytest.raises(FileFormatError, match=r"2.png is 8 high and 5 wide.*size=\(2, 3\)"):
        list(readers.image_folder(tmp_path)())
    _, second = readers.image_folder(tmp_path, size=(2, 3))()
    np.testing.assert_allclose(second["pixel"], [0.2] * 18, atol=1e-6)


@pytest.mark.parametrize("length", [0, 20, 2000])
def test_a_damaged_image_is_named(tmp_path, save, length):
    path = save("a/1.jpg", np.random.default_rng(0).integers(256, size=(99, 99), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(FileFormatError, match="1.jpg cannot be read as an image"):
        readers.image_folder(tmp_path)


def test_the_order_depends_on_seed_and_pass_alone(tmp_path, save):
    for n in range(12):
        save(f"{n:02}/1.png", np.uint8([[n]]))

    def order(reader, number):
        with reading_pass(number):
            samples = list(reader())
        assert all(round(each["pixel"][0] * 255) == each["label"] for each in samples)
        return [each["label"] for each in samples]

    one, same, other = (readers.image_folder(tmp_path, shuffle=True, seed=s) for s in (1, 1, 2))
    assert order(one, 0) != order(one, 3) == order(same, 3) != order(other, 3)
    assert sorted(order(one, 0)) == list(range(12))


def test_a_missing_pillow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match="extra 'images'") as caught:
        readers.image_folder(tmp_path)
    assert isinstance(caught.value, OarlockError)


def test_importing_readers_leaves_pillow_alone():
    program = "import sys, oarlock.readers; assert 'PIL' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"no tags here", b"II*\0\x08\0\0\0\xff\xff", b"MM\0*\xff"])
def test_unreadable_exif_is_passed_over(tmp_path, save, suffix, exif):
    clean = save(f".clean.{suffix}")
    save(f"a/1.{suffix}", exif=b"Exif\0\0" + exif)
    with Image.open(clean) as image:
        check(tmp_path, np.asarray(image).transpose(2, 0, 1) / 255)


@pytest.mark.parametrize(
    ("kind", "data", "crc_offset"),
    [
        (b"tEXt", b"Comment\0edited", 1),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(1 << 21)), 0),
        (b"iCCP", b"name\0\7junk", 0),
        (b"pHYs", b"\0", 0),
    ],
    ids=["a wrong checksum", "a long comment", "a bad profile", "a short chunk"],
)
def test_faulty_metadata_in_a_png_is_passed_over(tmp_path, save, kind, data, crc_offset):
    exif = Image.Exif()
    exif[0x0112] = 3
    content = (path := save("a/1.png", exif=exif)).read_bytes()
    chunk = len(data).to_bytes(4) + kind + data + (zlib.crc32(kind + data) ^ crc_offset).to_bytes(4)
    path.write_bytes(content[:33] + chunk + content[33:])
    check(tmp_path, np.rot90(COLOURS, 2).transpose(2, 0, 1) / 255)


def test_images_need_no_class(tmp_path, save):
    first, _ = save("new/1.png"), save("new/2.png", 255 - COLOURS)
    sources = [first, Image.fromarray(COLOURS), tmp_path / "new"]
    expected = np.stack([COLOURS] * 3 + [255 - COLOURS]).transpose(0, 3, 1, 2).reshape(4, -1) / 255
    np.testing.assert_allclose([each["pixel"] for each in readers.images(sources)()], expected)
    with pytest.raises(FileNotFoundError, match="absent.png"):
        readers.images(tmp_path / "absent.png")
