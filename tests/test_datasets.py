import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfexport import BadInput
from tfexport.datasets import load_dataset
from tfexport.labels import yolo_labels

BOX = [[20, 30, 40, 20]]


@pytest.fixture
def root(tmp_path):
    for name in ("valid/images/a.jpg", "valid/images/deep/b.PNG", "valid/images/._a.jpg", "valid/labels/a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf\r\n1 0.2 0.4 0.2 0.2\r\n\r\n")
    (tmp_path / "list.txt").write_text("./valid/images/a.jpg\n\nvalid\\images\\deep\\b.PNG\n")
    return tmp_path


def assert_clean(dataset):
    assert [sample.path.name for sample in dataset.samples] == ["a.jpg", "b.PNG"]
    first, background = (sample.labels(100, 200) for sample in dataset.samples)
    np.testing.assert_allclose(first.xywh, BOX)
    assert [dataset.names[index] for index in first.class_id] == ["dog"]
    assert not len(background.xywh)


@pytest.mark.parametrize(
    "text",
    [
        "val: valid/images\nnames: [cat, dog]",
        "\ufeffval: valid/images\r\nnames:\r\n  1: dog\r\n  0: cat\r\n",
        "val: ../valid/images\nnc: 2\nnames: ['cat', 'dog']\ndownload: exit(1)",
        "path: valid\nval: [images]\nnames: {'0': cat, '1': dog}",
        "path: C:\\Users\\ann\\pets\nval: valid\\images\nnames: [cat, dog]",
        "val: list.txt\nnames: [cat, dog]",
    ],
)
def test_yaml_as_people_save_it(root, text):
    (root / "data.yaml").write_bytes(text.encode())
    assert_clean(load_dataset(root / "data.yaml"))


def test_coco_with_scattered_ids(root):
    content = {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "deep/b.PNG"}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 18, "bbox": BOX[0]}],
    }
    (root / "valid" / "coco.json").write_text(json.dumps(content))
    dataset = load_dataset(root / "valid" / "coco.json")
    assert_clean(dataset)
    assert dataset.classes_in(["Dog", "bird", "cat"]).tolist() == [2, 0]
    assert dataset.classes_in(["x", "y", "z"]) is None


def test_roboflow_coco_has_an_unused_parent_category(root):
    content = {
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "categories": [{"id": 0, "name": "pets"}, {"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 2, "bbox": BOX[0]}],
    }
    (root / "valid" / "coco.json").write_text(json.dumps(content))
    dataset = load_dataset(root / "valid" / "coco.json")
    assert dataset.classes_in(["cat", "dog"])[dataset.samples[0].labels(1, 1).class_id].tolist() == [1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.yaml", "val: gone", "gone, which does not exist"),
        ("d.yaml", "names: [a]", "names no images"),
        ("d.yaml", "val: a\n\tb: c", "line 2"),
        ("d.yaml", "val: valid\nnames: {1: a}", "not numbered"),
        ("d.json", "[]", "not valid COCO JSON"),
        ("d.json", '{"images": [{"id": 1, "file_name": "z.jpg"}]}', "is not near it"),
    ],
)
def test_bad_datasets(root, name, text, message):
    (root / name).write_text(text)
    with pytest.raises(BadInput, match=message):
        load_dataset(root / name)


def test_polygons_and_bad_lines(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("0 0.1 0.3 0.3 0.3 0.2 0.5")
    np.testing.assert_allclose(yolo_labels(path, 1, 100, 200).xywh, BOX)
    for line, message in [("0 40 40 20 20", "between 0 and 1"), ("1 .1 .1 .1 .1", "class 1"), ("0 .1 .1", "2 numbers")]:
        path.write_text(f"\n{line}")
        with pytest.raises(BadInput, match=f"line 2: .*{message}"):
            yolo_labels(path, 1, 100, 200)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["0", "1", "0.5", "-1", "nan", "inf", "1e9", "x", "0,5", "\n", "\t"]), max_size=12))
def test_any_label_file_is_read_or_refused(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "fuzz.txt"
    path.write_text(" ".join(words))
    with contextlib.suppress(BadInput):
        labels = yolo_labels(path, 2, 10, 10)
        assert np.isfinite(labels.xywh).all() and set(labels.class_id) <= {0, 1}
