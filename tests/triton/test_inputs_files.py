"""An input's `file`: whole files, arrays, images and folders."""

import io
import os
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.triton.rendering import arrays, plan, problem, rendered, strings, tensor
from tritune.api.reasons import Failure
from tritune.triton.inputs.render import render

BLOB = tensor("BYTES", 1)
PIXELS = np.arange(30, dtype=np.uint8).reshape(2, 5, 3) * 8


def from_file(declared, name, shape=None, **fields):
    return plan(declared, inputs=[{"name": "x", "file": name, "shape": shape}], **fields)


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def png(image, **options):
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


PICTURE = png(Image.fromarray(PIXELS))


def test_a_folder_is_read_in_the_order_of_its_numbers_without_litter(tmp_path):
    litter = dict.fromkeys(["f/.DS_Store", "f/._a2", "f/Thumbs.db", "f/lost+found/x"], b"litter")
    write(tmp_path, {"f/a10": b"ten", "f/a2": b"two", "f/é ²": b"", **litter})
    assert strings(rendered(from_file(BLOB, "f"), tmp_path)) == [[b"two"], [b"ten"], [b""]]


@pytest.mark.parametrize(("name", "content"), [("a.txt", b"a"), (".", b"a"), ("inner", b"b"), ("inner/", b"b")])
def test_a_config_map_volume_is_read_through_its_links(tmp_path, name, content):
    write(tmp_path, {"..2026_01_01/a.txt": b"a", "..2026_01_01/inner/b.txt": b"b"})
    for link, target in {"..data": "..2026_01_01", "a.txt": "..data/a.txt", "inner": "..data/inner"}.items():
        (tmp_path / link).symlink_to(target)
    assert strings(rendered(from_file(BLOB, name), tmp_path)) == [[content]]


@pytest.mark.parametrize("name", ["folder/link", "folder", "up/private", "up/privat"])
def test_nothing_outside_the_folder_is_read_or_named(tmp_path, name):
    write(tmp_path, {"private": b"private", "files/folder/a": b"a"})
    (tmp_path / "files/folder/link").symlink_to(tmp_path / "private")
    (tmp_path / "files/up").symlink_to("..")
    message = problem(from_file(BLOB, name), tmp_path / "files")
    assert "outside spec.inputFiles" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cat.jpeg", 'Did you mean "cat.jpg"?'),
        ("nested", "sub-folders are not read"),
        ("pipes", "not a plain file"),
        ("loop", "not a file"),
        ("huge", "512 MiB"),
        ("a\0b", "NUL"),
        ("a" * 300, "too long"),
    ],
)
def test_a_file_that_cannot_be_sent_is_named(tmp_path, name, words):
    write(tmp_path, {"cat.jpg": b"", "nested/deeper/a": b"", "pipes/a": b"", "huge": b""})
    os.mkfifo(tmp_path / "pipes/b")
    os.truncate(tmp_path / "huge", 2**29 + 1)
    (tmp_path / "loop").symlink_to("loop")
    assert words in problem(from_file(BLOB, name), tmp_path)


def test_a_file_without_a_folder_asks_for_input_files(tmp_path):
    with pytest.raises(Failure, match=r"Set spec\.inputFiles"):
        render(from_file(BLOB, "a"), tmp_path / "out.json", None)


@pytest.mark.parametrize(
    ("declared", "array", "expected"),
    [
        (tensor("FP32", 2), np.array([0.5, -np.inf]), [[0.5, -np.inf]]),
        (tensor("FP16", 2), np.array([1, 2], ">i8"), [[1, 2]]),
        (tensor("INT32", 2), np.array([[1.0, 2.0], [3.0, 4.0]]), [[1, 2], [3, 4]]),
        (tensor("UINT64", 1), np.uint64(2**64 - 1), [[2**64 - 1]]),
        (tensor("BOOL", -1), np.array([0, 1]), [[False, True]]),
        (tensor("UINT8", -1), np.array([7, 8]), [[7, 8]]),
        (tensor("FP32", -1), np.zeros(0), [[]]),
    ],
)
def test_an_array_is_converted_and_split_by_its_batch(tmp_path, declared, array, expected):
    write(tmp_path, {"a.NPY": npy(array)})
    assert arrays(rendered(from_file(declared, "a.NPY"), tmp_path), declared.datatype) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (npy(np.array([0.5, 1])), "whole numbers"),
        (npy(np.array([np.nan, 1])), "whole numbers"),
        (npy(np.array([np.inf, 1])), "-128 to 127"),
        (npy(np.array([1, 200])), "-128 to 127"),
        (npy(np.array(["a", "b"])), "not real numbers"),
        (npy(np.array([1j, 2j])), "not real numbers"),
        (npy(np.zeros(3)), "[3] does not fit"),
        (npy(np.zeros((0, 2))), "no request"),
        (npy(np.array([{}, {}])), "without objects"),
        (npy(np.zeros(2))[:-1], "not a whole .npy"),
        (b"", "not a whole .npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_does_not_fit_is_refused(tmp_path, content, words):
    write(tmp_path, {"a.npy": content})
    message = problem(from_file(tensor("INT8", 2), "a.npy"), tmp_path)
    assert message.startswith('spec.models[0].inputs[0].file (input "x"): "a.npy": ')
    assert words in message


def test_an_array_must_have_the_shape_that_the_job_states(tmp_path):
    write(tmp_path, {"a.npy": npy(np.zeros(3))})
    assert "[3], not [4]" in problem(from_file(tensor("FP32", -1), "a.npy", [4]), tmp_path)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (tensor("UINT8", -1, -1, 3), PIXELS),
        (tensor("INT32", 3, 2, 5), PIXELS.transpose(2, 0, 1)),
        (tensor("INT8", 2, 5, 3), PIXELS.astype(int) - 128),
        (tensor("FP64", -1, -1, -1, layout="NCHW"), PIXELS.transpose(2, 0, 1) / 255),
        (tensor("UINT8", -1, 2, 5, 3), PIXELS[None]),
        (tensor("UINT8", 2, 2, 5, 3), np.stack([PIXELS, PIXELS])),
        (tensor("UINT8", -1, -1), np.asarray(Image.fromarray(PIXELS).convert("L"))),
        (tensor("UINT8", -1), np.frombuffer(PICTURE, np.uint8)),
    ],
)
def test_an_image_takes_the_inputs_layout_and_scale(tmp_path, declared, expected):
    write(tmp_path, {"a": PICTURE})
    assert arrays(rendered(from_file(declared, "a"), tmp_path), declared.datatype) == [expected.tolist()]


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("RGBA", (9, 9), (10, 20, 30, 255)), [10, 20, 30]),
        (Image.new("RGB", (9, 9), (255, 0, 0)).quantize(), [255, 0, 0]),
        (Image.new("I;16", (9, 9), 0x8000), [128] * 3),
        (Image.new("1", (9, 9), 1), [255] * 3),
    ],
)
def test_any_kind_of_image_is_resized_to_the_shape(tmp_path, image, colour):
    write(tmp_path, {"a.png": png(image)})
    steps = rendered(from_file(tensor("UINT8", -1, -1, 3), "a.png", [2, 5, 3]), tmp_path)
    assert arrays(steps, "UINT8") == [[[colour] * 5] * 2]


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path, {"a.png": png(Image.fromarray(PIXELS), exif=exif)})
    steps = rendered(from_file(tensor("UINT8", -1, -1, 3), "a.png"), tmp_path)
    assert arrays(steps, "UINT8") == [np.rot90(PIXELS, -1).tolist()]


@pytest.mark.parametrize(
    ("declared", "content", "words"),
    [
        (tensor("FP32", 3, 8, 3), PICTURE, "channels"),
        (tensor("FP32", -1, -1, -1), PICTURE, "channels"),
        (tensor("FP32", 16), PICTURE, "an image does not fit"),
        (tensor("FP32", 3, 8, 8), PICTURE[:-30], "not a whole image"),
        (tensor("FP32", 3, 8, 8), b"1,2,3", "not a whole image"),
        (tensor("FP32", 3, 10**5, 10**5), PICTURE, "512 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_does_not_fit_is_refused(tmp_path, declared, content, words):
    write(tmp_path, {"a.png": content})
    assert words in problem(from_file(declared, "a.png"), tmp_path)


def test_two_folders_are_paired_and_must_be_as_long(tmp_path):
    write(tmp_path, {"a/1": b"a1", "a/2": b"a2", "b/1": b"b1", "b/2": b"b2"})
    pair = plan(BLOB, tensor("BYTES", 1, name="y"), inputs=[{"name": "x", "file": "a"}, {"name": "y", "file": "b"}])
    steps = rendered(pair, tmp_path)
    assert (strings(steps), strings(steps, "y")) == ([[b"a1"], [b"a2"]], [[b"b1"], [b"b2"]])
    write(tmp_path, {"b/3": b"b3"})
    assert '2 for "x", 3 for "y"' in problem(pair, tmp_path)


@pytest.mark.parametrize(
    ("declared", "second", "words"),
    [
        (tensor("INT32", -1), [1, 2, 3], "its shape differs"),
        (tensor("INT32", 2, is_shape_tensor=True), [1, 3], "this shape tensor differs"),
    ],
)
def test_only_like_requests_can_be_stacked(tmp_path, declared, second, words):
    write(tmp_path, {"f/1.npy": npy(np.array([1, 2])), "f/2.npy": npy(np.array(second))})
    assert arrays(rendered(from_file(declared, "f"), tmp_path), "INT32") == [[1, 2], second]
    message = problem(from_file(declared, "f", largest_client_batch=2), tmp_path)
    assert "space.clientBatchSize" in message
    assert words in message


@pytest.mark.parametrize(("name", "content"), [("a.png", PICTURE), ("a.npy", npy(PIXELS))], ids=["png", "npy"])
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, content, data):
    at, patch = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=3))
    write(folder := tmp_path_factory.getbasetemp(), {name: content[:at] + patch + content[at + len(patch) :]})
    with suppress(Failure):
        assert rendered(from_file(tensor("UINT8", 2, 5, 3), name), folder)[0]["x"]["shape"] == [2, 5, 3]
