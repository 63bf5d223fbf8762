"""Globs and lists as sources of `predict`."""

from pathlib import Path

import pytest

from tfexport import BadInput
from tfexport.data.sources import find_inputs

FILES = ["in/a.jpg", "in/b [1].PNG", "in/deep/a.jpg", "in/.a.jpg", "in/clip.mp4", "in/a.json", "out/a.jpg", "[x]/c.jpg"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.touch()


def found(*sources):
    return {it.origin.as_posix(): it.stem.as_posix() for it in find_inputs(sources, Path("out"))}


def test_a_glob_finds_images_and_videos_and_keeps_their_folders():
    assert found("in/*") == {"in/a.jpg": "a", "in/b [1].PNG": "b [1]", "in/clip.mp4": "clip"}
    assert found("**/a.jpg") == {"in/a.jpg": "in/a", "in/deep/a.jpg": "in/deep/a"}  # no earlier result
    assert found("out/*.jpg") == {"out/a.jpg": "a"}
    assert list(found(f"{Path.cwd()}/in/*/?.jpg").values()) == ["deep/a"]
    assert list(found("in/d*/../../in/a.jpg").values()) == ["deep/in/a"]


def test_brackets_in_a_name_that_exists_are_text():
    assert found("in/b [1].PNG", "[x]/*.jpg") == {"in/b [1].PNG": "b [1]", "[x]/c.jpg": "c"}


def test_a_list_as_windows_saves_it():
    Path("in/list.TXT").write_bytes('\ufeff"deep\\a.jpg"\r\n\r\nin/clip.mp4 \r\n*.PNG\r\n[x]\r\n'.encode())
    assert list(found("in/list.TXT")) == ["in/deep/a.jpg", "in/clip.mp4", "in/b [1].PNG", "[x]/c.jpg"]


@pytest.mark.parametrize(
    ("source", "lines", "message"),
    [
        ("in/*.bmp", "", r"in/\*.bmp matches no image"),
        ("in/z/y.jpg", "", "does not exist"),
        ("in/list.txt", "\n", "has no images"),
        ("in/list.txt", "deep\nz.jpg", "line 2: there is no image or video z.jpg"),
        ("in/list.txt", "x" * 5000, "line 1: there is no image"),
        ("in/list.txt", "a.jpg", "both beside the list and in the current folder"),
        ("ftp://user:secret@camera/1", "", "no ftp:// address"),
        ("in/list.txt", "rtsp://user:secret@/1", "has no valid host"),
        ("user:secret@camera/1", "", "address with no scheme"),
        ("in/list.txt", "rtsp//user:secret@camera/1", "address with no scheme"),
    ],
    ids=range(10),
)
def test_what_names_nothing_or_two_things_is_refused(source, lines, message):
    Path("a.jpg").touch()
    Path("in/list.txt").write_text(lines)
    with pytest.raises(BadInput, match=message) as caught:
        found(source)
    assert "secret" not in str(caught.value)
