"""The data layers. Their tops are outputs here, so a forward pass shows each batch."""

import io

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

from oarlock import OarlockError
from oarlock.compat import caffe
from oarlock.compat.caffe.data.pictures import resized
from tests.compat.caffe.nets import assert_close, drawn, layer, net_of

IMAGES = np.random.default_rng(0).integers(256, size=(5, 3, 4, 6), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def database(transform="", source="db", size=2, **options):
    own = f'data_param {{ source: "{source}" backend: LMDB batch_size: {size} }}'
    return net_of(layer("Data", "", "x y", f"{own} transform_param {{ {transform} }}"), **options)


def batches(net, count):
    found = [net.forward() for _ in range(count)]
    return [np.concatenate([each[top] for each in found]) for top in net.outputs]


def png(image):
    stream = io.BytesIO()
    Image.fromarray(image[::-1].transpose(1, 2, 0)).save(stream, "PNG")
    return stream.getvalue()


def write_records(*values):
    with lmdb.open("db") as opened, opened.begin(write=True) as transaction:
        for at, value in enumerate(values):
            transaction.put(b"%d" % at, value)


@pytest.mark.parametrize("images", [IMAGES, drawn(5, 2, 3, 1)], ids=["bytes", "floats"])
def test_a_written_database_is_read_round_and_round(images):
    assert caffe.write_lmdb("db", zip(images, range(5), strict=True)) == 5
    first, second = database(), database()
    x, y = batches(first, 4)
    assert y.tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert_close(x, images[y.astype(int)])
    assert second.forward()["y"].tolist() == [0, 1]
    with pytest.raises(OarlockError, match="exists already"):
        caffe.write_lmdb("db", [])


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(OarlockError, match="Sample 1 must be a pair"):
        caffe.write_lmdb("db", [(IMAGES[0], 0), (np.ones(3), 1)])
    assert not list(tmp_path.iterdir())


def test_training_crops_anywhere_and_mirrors():
    caffe.write_lmdb("db", [(image := np.arange(12.0).reshape(1, 3, 4), 0)])
    x, _ = batches(database("crop_size: 2 mirror: true", size=200, phase=caffe.TRAIN), 1)
    crops = [image[:, i : i + 2, j : j + 2] for i in range(2) for j in range(3)]
    possible = {tuple(each[..., ::way].ravel()) for each in crops for way in (1, -1)}
    assert {tuple(each.ravel()) for each in x} == possible


def test_encoded_records():
    write_records(caffe.caffe_pb2.Datum(data=png(IMAGES[0]), encoded=True).SerializeToString())
    assert_close(database().forward()["x"][0], IMAGES[0])
    grey = np.tensordot([0.114, 0.587, 0.299], IMAGES[0], 1)
    np.testing.assert_allclose(
        database("force_gray: true").forward()["x"][0], grey[None], atol=0.51
    )


def test_v1_data_layers_keep_their_transform():
    caffe.write_lmdb("db", [(IMAGES[0], 0)])
    own = 'top: "x" data_param { source: "db" backend: LMDB batch_size: 1 scale: 0.5 }'
    assert_close(net_of(f"layers {{ type: DATA {own} }}").forward()["x"], IMAGES[:1] / 2)
    assert_close(net_of(f'layer {{ type: "Data" {own} }}').forward()["x"], IMAGES[:1])


def test_faulty_databases(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"source 'db', which does not exist.*input_shapes"):
        database()
    assert database(input_shapes={"x": (3, 1, 2, 2)}).blobs["y"].shape == (3,)
    caffe.write_lmdb("mixed", [(IMAGES[0], 0), (IMAGES[0, :, :3], 1)])
    write_records(b"\xff\xff")
    for complaint, make in {
        "is not a Datum": database,
        "as an LMDB": lambda: database(source="."),
        "LEVELDB": lambda: net_of(layer("Data", "", "x", 'data_param { source: "db" }')),
        "Resize or crop them": lambda: database(source="mixed").forward(),
        "has crop_size 5": lambda: database("crop_size: 5", "mixed"),
        "has 2 mean_value": lambda: database("mean_value: [1, 2]", "mixed"),
    }.items():
        with pytest.raises(OarlockError, match=complaint):
            make()
    file = tmp_path / "mixed/data.mdb"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OarlockError, match="cut short"):
        database(source="mixed")


def image_list(tmp_path, own=""):
    for at, image in enumerate(IMAGES):
        (tmp_path / f"an image {at}.png").write_bytes(png(image))
    (tmp_path / "list.txt").write_text("".join(f"image {at}.png {at}\r\n" for at in range(5)))
    own = f'image_data_param {{ source: "list.txt" root_folder: "an " batch_size: 2 {own} }}'
    return net_of(layer("ImageData", "", "x y", own + " transform_param { mean_value: [1, 2, 3] }"))


def test_image_data_is_bgr_and_shuffles_at_each_wrap(tmp_path):
    x, y = batches(image_list(tmp_path, "shuffle: true"), 10)
    assert_close(x, IMAGES[y.astype(int)] - np.reshape([1, 2, 3], (3, 1, 1)))
    rounds = y.reshape(4, 5)
    assert (np.sort(rounds) == np.arange(5)).all() and len(np.unique(rounds, axis=0)) > 1
    halved = image_list(tmp_path, "new_height: 2 new_width: 3").forward()["x"][0, 0] + 1
    np.testing.assert_allclose(halved, IMAGES[0, 0].reshape(2, 2, 3, 2).mean((1, 3)), atol=0.5)
    (tmp_path / "list.txt").write_text("a.png 1\n\nb.png\n")
    with pytest.raises(OarlockError, match="list.txt, line 3"):
        net_of(layer("ImageData", "", "x", 'image_data_param { source: "list.txt" }'))


def test_enlarging_holds_the_edges():
    assert resized(np.uint8([[[0, 100]]]), 1, 4).tolist() == [[[0, 25, 75, 100]]]


def hdf5_net(tmp_path, own="", tops="x y"):
    for name, rows in (("a.h5", np.arange(3)), ("b.h5", np.arange(3, 7))):
        with h5py.File(name, "w") as file:
            file["x"], file["y"] = np.outer(rows, [1.0, -1]), rows
    (tmp_path / "list.txt").write_text("a.h5\n  b.h5")
    return net_of(
        layer("HDF5Data", "", tops, f'hdf5_data_param {{ source: "list.txt" batch_size: 2 {own} }}')
    )


def test_hdf5_data_runs_across_files(tmp_path):
    assert batches(hdf5_net(tmp_path), 5)[1].tolist() == [*range(7), 0, 1, 2]
    x, y = batches(hdf5_net(tmp_path, "shuffle: true"), 14)
    assert_close(x, np.outer(y, [1, -1]))
    rounds = y.reshape(4, 7)
    assert (np.sort(rounds) == np.arange(7)).all() and len(np.unique(rounds, axis=0)) > 1
    with pytest.raises(OarlockError, match="finds no 'label' in .*a.h5"):
        hdf5_net(tmp_path, tops="x label")


def test_dummy_data_fills_constants_once():
    fillers = 'data_filler { value: 3 } data_filler { type: "gaussian" }'
    own = f"dummy_data_param {{ num: [2, 1] channels: 3 height: 1 width: 1 {fillers} }}"
    net = net_of(layer("DummyData", "", "x y", own))
    first = net.forward()
    net.blobs["x"].data[0] = 7
    second = net.forward()
    assert (
        first["x"].ravel().tolist() == [3] * 6 and second["x"].ravel().tolist() == [7] * 3 + [3] * 3
    )
    assert first["y"].shape == (1, 3, 1, 1) and (first["y"] != second["y"]).all()


def test_memory_data():
    own = "memory_data_param { batch_size: 2 channels: 3 height: 4 width: 6 }"
    net = net_of(layer("MemoryData", "", "x y", own))
    with pytest.raises(OarlockError, match="set_input_arrays"):
        net.forward()
    with pytest.raises(OarlockError, match="multiple of its batch_size 2"):
        net.set_input_arrays(IMAGES, np.arange(5))
    net.set_input_arrays(IMAGES[:4], np.arange(4))
    x, y = batches(net, 3)
    assert y.shape == (6, 1, 1, 1) and y.ravel().tolist() == [0, 1, 2, 3, 0, 1]
    assert_close(x, IMAGES[y.ravel().astype(int)])


def test_window_data_draws_background_and_then_foreground(tmp_path):
    (tmp_path / "a.png").write_bytes(png(IMAGES[0]))
    (tmp_path / "boxes.txt").write_text("# 0\na.png\n3\n4\n6\n2\n7 0.9 1 1 3 3\n7 0.1 3 0 5 2\n")

    def windows(own, size):
        own = f'window_data_param {{ source: "boxes.txt" batch_size: 4 {own} }}'
        transform = f"transform_param {{ crop_size: {size} mean_value: 1 }}"
        return net_of(layer("WindowData", "", "x y", f"{own} {transform}")).forward()

    found = windows("", 3)
    assert_close(windows("scale: 0.5", 3)["x"], found["x"] / 2)
    assert found["y"].tolist() == [0, 0, 0, 7]
    assert_close(found["x"][2:] + 1, [IMAGES[0, :, :3, 3:], IMAGES[0, :, 1:, 1:4]])
    # With its context the box covers rows 0 to 5, of which the image has four.
    padded = windows("context_pad: 1", 5)["x"][3]
    assert_close(padded[:, :3] + 1, resized(IMAGES[0], 3, 5))
    assert not padded[:, 3:].any()
