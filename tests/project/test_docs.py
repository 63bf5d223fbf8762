"""The manual's examples, run in the order that a reader meets them."""

import re
import shlex
import shutil

import cv2

from tests.commands.test_predict import film
from tests.support import networks
from tests.support.paths import ROOT
from tfexport.core.images import read_image, stock_photographs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_examples(cli, tmp_path):
    network = networks.tiny(head=[[-1, 1, "Conv", [32]], networks.TINY["head"][1]])
    network.names = ["person", "bus", "tie"]
    networks.save(network, tmp_path / "yolo11n.pt")
    shutil.copytree(stock_photographs()[0].parent, tmp_path / "photos")
    film(tmp_path / "street.avi", cv2.resize(read_image(stock_photographs()[0]), (160, 120)), 2)
    commands = 0
    for page in PAGES:
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
            if language == "python":
                exec(code, {})
            for line in re.findall(r"^tfexport (.*)", code, re.MULTILINE):
                result = cli(*shlex.split(line, comments=True))
                assert result.exit_code == 0, f"{page.name}: {line}\n{result.output}"
                commands += 1
    assert commands >= 8


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
