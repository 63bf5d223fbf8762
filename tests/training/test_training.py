"""That a run learns, survives SIGKILL and goes through build, verify and bench is shown by docs/training.md."""

import copy
import csv
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import ultralytics
import yaml
from ultralytics.utils import checks, events

import tfexport
from tests.support import networks
from tests.support.paths import ROOT
from tfexport import shapes
from tfexport.core.errors import BadInput
from tfexport.models.yolo import architecture
from tfexport.reports.training import training_page
from tfexport.training import runs
from tfexport.training.data import read_data
from tfexport.training.settings import parse_words
from tfexport.training.yolo import ranks, trainer
from tfexport.training.yolo.transfer import transfer

QUICK = {"imgsz": 64, "batch": 4, "nbs": 4, "epochs": 2, "plots": False, "device": "cpu"}
BLOCK, DETECT = networks.TINY["head"]


def model_yaml(path, **changes):
    path.write_text(yaml.safe_dump({**networks.TINY, **changes}))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def history(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def stop_at(epoch):
    def progress(stage, done=0, total=None):
        if stage.startswith(f"Epoch {epoch} "):
            raise KeyboardInterrupt

    return progress


class Payload:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


@pytest.fixture
def dataset(tmp_path):
    return shapes.generate(tmp_path / "Zoë's [data] 猫", train=8, val=4)


@pytest.fixture
def model(tmp_path):
    return model_yaml(tmp_path / "tiny.yaml")


@pytest.fixture
def train(model, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda model=model, **changes: tfexport.train(model, **{"data": dataset, **QUICK, **changes})


@pytest.fixture(autouse=True)
def no_way_out(monkeypatch):
    """As if the program had imported Ultralytics online. Ultralytics swallows errors, so attempts are counted."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("forbidden in this test")

    for name in ("getaddrinfo", "gethostbyname", "create_connection"):
        monkeypatch.setattr(socket, name, refuse)
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, refuse)
    monkeypatch.setattr(checks, "AUTOINSTALL", True)
    monkeypatch.setattr(checks, "ONLINE", True, raising=False)  # later releases ask each time
    monkeypatch.delenv("YOLO_OFFLINE", raising=False)
    monkeypatch.setattr(checks, "check_uv", refuse)  # the first step of an installation
    monkeypatch.setattr(checks, "ARM64", False)
    monkeypatch.setattr(ultralytics.engine.trainer, "check_amp", refuse)  # on a GPU, it downloads a model
    monkeypatch.setattr(events, "callbacks", dict.fromkeys(ultralytics.utils.callbacks.default_callbacks, refuse))
    checks.check_font.__wrapped__.cache_clear()
    yield
    assert not attempts


@pytest.fixture
def stopped(train, tmp_path):
    with pytest.raises(KeyboardInterrupt, match="--resume run"):
        train(out="run", epochs=3, progress=stop_at(3))
    return tmp_path / "run"


def test_a_whole_run_with_awkward_names(cli, model, dataset, checkpoint, tmp_path):
    names = ["猫", 'a "b", c', "n01440764"]
    marks = [tmp_path / name for name in ("download", "cache")]
    dataset.write_text(
        yaml.safe_dump(
            {**yaml.safe_load(dataset.read_text()), "names": names, "download": f"open({str(marks[0])!r}, 'w')"}
        )
    )
    (dataset.parent / "labels/train.cache").write_bytes(pickle.dumps(Payload(marks[1])))
    with (dataset.parent / "images/train/00000.jpg").open("ab") as photograph:
        photograph.write(b"a camera's trailer")
    before, threads = contents(dataset.parent), torch.get_num_threads()
    start, out = shutil.copy(checkpoint, dataset.parent.with_name("it's.pt")), tmp_path / "Zoë's [run] 1"

    options = ["--imgsz", 64, "--epochs", 2, "--batch", 4, "--device", "cpu", "--out", out, "--json"]
    result = cli("train", model, "--data", dataset, "--from", start, *options, "weight_decay=1e-4")
    document = json.loads(result.stdout)
    assert result.exit_code == 0 and document["ok"] and document["epochs"] == 2
    assert document["arguments"]["weight_decay"] == 1e-4 and document["arguments"]["amp"] is True
    assert "New layers: 6 (part of Detect)." in result.stderr  # one class has a new name
    assert list(networks.load(document["files"]["best"]).names.values()) == names
    assert {"val_batch0_pred", "BoxPR_curve", "train_batch0"} <= {it.stem for it in out.iterdir()}
    assert len([*out.glob("results.png"), *out.glob("results.svg")]) == 1  # by the release
    assert contents(dataset.parent) == before and not any(mark.exists() for mark in marks)
    assert torch.get_num_threads() == threads
    assert architecture.build_network(architecture.file_config(out / "model.yaml", "model.yaml"), "again")


def test_the_recipe_applies(train, model, tmp_path):
    run = train(epochs=6, val=False)
    assert training_page(run).summary[-1].endswith(f"tfexport build {run.best}")  # whose default size is the run's
    rates = [float(row["lr/pg1"]) for row in history(run.folder)]
    assert rates[0] < rates[1]  # warming up
    cosine = 0.008 * (0.01 + 0.99 * (1 + torch.cos(torch.arange(6) * torch.pi / 6)) / 2)
    assert rates[3:] == pytest.approx(cosine[3:].tolist(), rel=1e-3) and rates[2] < cosine[2]
    assert "SGD(lr=0.008" in (run.folder / "train.log").read_text()

    twin = model_yaml(tmp_path / "twin.yaml", head=[[-1, 1, "C3k2", [64]], DETECT])
    assert train(twin, epochs=1).outcome.arguments["lr0"] == 0.01
    again = train(optimizer="AdamW", epochs=1)
    assert "AdamW(lr=0.0008" in (again.folder / "train.log").read_text()
    assert (run.folder, again.folder) == (Path("runs/tiny"), Path("runs/tiny-2"))


@pytest.mark.parametrize(
    ("task", "head", "score"),
    [
        ("segment", ["Segment", ["nc", 8, 16]], "M"),
        ("pose", ["Pose", ["nc", "kpt_shape"]], "P"),
        ("obb", ["OBB", ["nc", 1]], "B"),
    ],
)
def test_other_tasks(train, tmp_path, task, head, score):
    model = model_yaml(
        tmp_path / "task.yaml", head=[BLOCK, [[3, 5], 1, *head]], kpt_shape=[17, 3], end2end=task == "obb"
    )
    run = train(model, data=shapes.generate(tmp_path / task, task, 8, 4), epochs=1)
    assert f"mAP50({score})" in run.outcome.metrics
    assert ultralytics.YOLO(run.best).task == task


def test_layers_are_found_again_after_an_inserted_block():
    stock = architecture.built_in_config("yolo11n")
    source = architecture.build_network(stock, "source")
    config = copy.deepcopy(stock)
    config["head"].insert(0, [-1, 1, "TransformerBlock", [1024, 4]])
    for row in config["head"]:
        if isinstance(row[0], list):
            row[0] = [index + (index >= 10) for index in row[0]]
    network = architecture.build_network(config, "model")
    layers = transfer(network, source, "source")
    assert [(layer.index, layer.new) for layer in layers if layer.new] == [(11, network.model[11].np)]
    assert all(layer.source == layer.index - (layer.index > 11) for layer in layers if not layer.new)
    assert torch.equal(network.model[21].conv.weight, source.model[20].conv.weight)


def test_the_transformer_neck_starts_from_real_checkpoints(data):
    def new_layers(model, file):
        network = architecture.build_network(architecture.built_in_config(model), model)
        return [layer.index for layer in transfer(network, networks.load(data / "models" / file), file) if layer.new]

    assert new_layers("yolo11n-tf-p5", "yolo11n.pt") == [22]
    assert new_layers("yolo11n-tf", "yolo11n-transformer.pt") == []


def test_a_checkpoint_trains_further(train, checkpoint, dataset):
    run = train(checkpoint, epochs=1, lr0=1e-9, warmup_epochs=0)
    old, new = (networks.load(path).model[5].conv_qkv.conv.weight for path in (checkpoint, run.best))
    assert torch.allclose(old, new, atol=1e-3)


def test_resume(stopped, dataset, tmp_path, cli):
    first_rows = history(stopped)
    with (stopped / "results.csv").open("a") as file:
        file.write("3,0.1\n")  # killed after the row, before the checkpoint
    moved, folder = dataset.parent.rename(tmp_path / "moved"), stopped.rename(tmp_path / "it's moved")
    with pytest.raises(BadInput, match="does not exist"):
        tfexport.train(resume=folder)
    run = tfexport.train(resume=folder / "weights/last.pt", data=moved, batch=2)
    assert (run.outcome.resumed_after, run.outcome.epochs, run.outcome.arguments["batch"]) == (2, 3, 2)
    assert history(folder)[:2] == first_rows and [row["epoch"] for row in history(folder)] == ["1", "2", "3"]
    assert not stopped.exists()
    assert "has finished" in cli("train", "--resume", folder).stderr


def test_resume_keeps_the_optimizer_and_the_weights(stopped, monkeypatch):
    saved = torch.load(stopped / runs.LAST, weights_only=False)

    def compare(self, event):
        if event == "on_train_start":
            state, ours = saved["optimizer"]["state"], self.optimizer.state_dict()["state"]
            assert state and all(
                torch.equal(ours[key]["momentum_buffer"].half(), it["momentum_buffer"]) for key, it in state.items()
            )
            assert all(map(torch.equal, self.model.parameters(), saved["ema"].float().parameters()))
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer._Overrides, "run_callbacks", compare)
    with pytest.raises(KeyboardInterrupt):
        tfexport.train(resume=stopped)


@pytest.mark.parametrize("target", ["start.pt", "run/weights/last.pt", "run/weights/best.pt"])
def test_no_code_from_a_checkpoint_runs(stopped, train, tmp_path, target):
    content = {**torch.load(stopped / runs.LAST, weights_only=False), "best_fitness": 9.0}  # best.pt is never beaten
    torch.save(content, stopped / runs.LAST)
    torch.save({**content, "extra": Payload(tmp_path / "mark")}, tmp_path / target)
    run = train(start_from=target) if target == "start.pt" else tfexport.train(resume=stopped)
    assert b"mkdir" not in run.best.read_bytes() and not (tmp_path / "mark").exists()


def test_a_kill_while_saving_leaves_the_last_checkpoint_whole(stopped, monkeypatch):
    before, write = (stopped / runs.LAST).read_bytes(), Path.write_bytes

    def cut_short(path, data):
        write(path, data[: 100 if path.suffix == ".pt" else None])
        if path.suffix == ".pt":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", cut_short)
    with pytest.raises(KeyboardInterrupt):
        tfexport.train(resume=stopped)
    assert (stopped / runs.LAST).read_bytes() == before


def test_recovery_from_nan_in_a_folder_with_an_apostrophe(train, monkeypatch):
    validate, spoiled = trainer._Overrides.validate, [1]

    def spoil_once(self):
        metrics, fitness = validate(self)
        return metrics, float("nan") if self.epoch == 1 and spoiled and spoiled.pop() else fitness

    monkeypatch.setattr(trainer._Overrides, "validate", spoil_once)
    assert any("recovering from last.pt" in note for note in train(out="it's").outcome.notes)


def test_fp16_is_tried_on_the_network_itself(train, monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "_FP16_DEVICES", ("cpu",))
    with pytest.raises(KeyboardInterrupt):
        train(out="run", progress=stop_at(2))
    assert torch.load("run/weights/last.pt", weights_only=False)["scaler"]["scale"] > 1

    network = networks.tiny()
    network.model[0].conv.weight.data.fill_(6e4)
    run = train(start_from=networks.save(network, tmp_path / "overflows.pt"), epochs=1)
    assert any("Trained in FP32" in note for note in run.outcome.notes)


def test_two_ranks_train_one_network(train, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(ranks, "_RANK_MODULE", "tests.support.cpu_ranks")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    stages = []
    run = train(device="0,1", out="it's", progress=lambda stage, *_: stages.append(stage))
    (weights, seen), (other_weights, other_seen) = (torch.load(run.folder / f"rank{rank}.bin") for rank in (0, 1))
    assert torch.equal(weights, other_weights) and sorted(seen + other_seen) == list(range(8))
    assert run.outcome.epochs == len(history(run.folder)) == 2 and "Epoch 1 of 2" in stages
    assert type(networks.load(run.best).model[5]).__name__ == "TransformerBlock"
    assert not (tmp_path / "config/Ultralytics").exists()


def test_ctrl_c(model, dataset, tmp_path):
    arguments = ["train", model, "--data", dataset, "--imgsz", "64", "--device", "cpu", "--json", "plots=false"]
    environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path / "config")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tfexport", *arguments], cwd=tmp_path, env=environment, **pipes) as it:
        try:
            assert any(line.startswith("Epoch 2 ") for line in it.stderr)
            with pytest.raises(BadInput, match="another process"):
                tfexport.train(resume=tmp_path / "runs/tiny")
            it.send_signal(signal.SIGINT)
            output, errors = it.communicate(timeout=60)
        finally:
            it.kill()
    assert it.returncode == 130 and "Traceback" not in errors
    assert json.loads(output)["remedy"] == "Go on with: tfexport train --resume runs/tiny"
    assert not (tmp_path / "config/Ultralytics").exists()


def test_only_a_run_without_weights_gives_up_its_folder(stopped, train, tmp_path):
    before = contents(stopped)
    for folder in (stopped, tmp_path):
        with pytest.raises(BadInput, match="never overwritten"):
            train(out=folder)
    assert contents(stopped) == before
    with pytest.raises(KeyboardInterrupt):
        train(out="early", progress=stop_at(1))
    with pytest.raises(BadInput, match="before the end of its first epoch"):
        tfexport.train(resume="early")
    assert train(out="early", epochs=1).best.exists()


@pytest.mark.parametrize(
    ("block", "words", "message"),
    [
        ([64, 6], "", "layer 5 (TransformerBlock): 6 heads do not divide its 32 attention channels"),
        ([64, 2, 1, 1.5], "", "layer 5 (TransformerBlock) cannot take [2, 1, 1.5]"),
        ([64, 2, 2], "--imgsz 1280", "layer 5 (TransformerBlock) attends over 80x80 = 6,400 tokens"),
        ([64, 2, 2], "--imgsz 1280", "10.5 GFLOPs for each image, and 10.5 GB for each copy"),
        ([64, 2], "--imgsz 1024 multi_scale=0.25", "attends over 80x80"),
        ([64, 2], "--imgsz 100", "96x96 or 128x128"),
        ([64, 2], "--imgsz 64x96", "takes one side"),
        ([64, 2], "--epochs 0", "epochs"),
        ([64, 2], "--batch 0", "batch 0"),
        ([64, 2], "--device 0,1,2", "cannot share batch 16"),
        ([64, 2], "--device 0,0", "not a device"),
        ([64, 2], "--from yolo11n.pt", "nothing is ever downloaded"),
        ([64, 2], "--resume run", "keeps its model"),
        ([64, 2], "--resume run lr0=0.1", "cannot change in a resumed run"),
        ([64, 2], "mosaik=0", "Did you mean mosaic"),
        ([64, 2], "mosaic=lots", "invalid type"),
        ([64, 2], "optimizer=Sgb", "optimizer"),
        ([64, 2], "optimizer=auto lr0=0.1", "ignores lr0"),
        ([64, 2], "dropout=0.2", "TransformerBlock row"),
        ([64, 2], "exist_ok=true", "never overwritten"),
        ([64, 2], "out=here", "--help"),
        ([64, 2], "other.yaml", "second MODEL"),
    ],
)
def test_refusals_come_before_any_work(cli, dataset, tmp_path, block, words, message):
    model = model_yaml(tmp_path / "model.yaml", head=[[-1, 1, "TransformerBlock", block], DETECT])
    result = cli("train", model, "--data", dataset, *words.split())
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "runs").exists()


def test_large_attention_can_be_allowed(train):
    with pytest.raises(KeyboardInterrupt):
        train(imgsz=1280, allow_large_attention=True, progress=stop_at(1))


def test_unfit_models_and_checkpoints(train, checkpoint, dataset, tmp_path):
    fused = networks.save(networks.tiny().fuse(verbose=False), tmp_path / "fused.pt")
    for model, start, message in [
        (
            tmp_path / "tiny.yaml",
            networks.save(
                networks.tiny(backbone=[[-1, 1, "Conv", [8, 3, 2]], *networks.TINY["backbone"][1:]]),
                tmp_path / "thin.pt",
            ),
            "another scale",
        ),
        (tmp_path / "tiny.yaml", fused, "fused for inference"),
        (checkpoint, checkpoint, "weights of its own"),
        (dataset, None, "not a model YAML"),
        (model_yaml(tmp_path / "row.yaml", head=[["Detect"]]), None, "layer 5 is"),
        (model_yaml(tmp_path / "cls.yaml", head=[[-1, 1, "Classify", ["nc"]]]), None, "Classify head"),
        (model_yaml(tmp_path / "pose.yaml", head=[BLOCK, [[3, 5], 1, "Pose", ["nc", [3, 3]]]]), None, "kpt_shape"),
    ]:
        with pytest.raises(BadInput, match=message):
            train(model, start_from=start)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("labels/train/00001.txt", "3 0.5 0.5 0.1 0.1", r"00001.jpg or its label .* class 3 exceeds"),
        ("images/val/00001.jpg", "not an image", r"00001.jpg is damaged"),
        ("data.yaml", "train: images/train\nnames: [a]", "no `val` images"),
        ("data.yaml", "train: images/train\nval: images/val", "names no classes"),
        ("data.yaml", "train: images/train\nval: images/val\nnames: [a]\nnc: 3", "1 names, but `nc: 3`"),
        ("data.yaml", "train: labels\nval: images/val\nnc: 3", "`train` of .* holds no images"),
        ("data.yaml", "train: gone\nval: gone\nnc: 3\ndownload: raise SystemExit", "Nothing is ever downloaded"),
    ],
)
def test_bad_data(train, dataset, file, content, message):
    (dataset.parent / file).write_text(content)
    with pytest.raises(BadInput, match=message):
        train()


def test_data_yaml_as_people_save_it(dataset):
    plain = read_data(dataset)
    listed = [f"./images/train/{Path(image).name}" for image in plain["train"]]
    (dataset.parent / "train.txt").write_text("\r\n".join(listed))
    text = "path: C:\\elsewhere\r\ntrain: [train.txt]\r\nvalidation: ..\\images\\val\r\nnc: 3\r\n"
    dataset.write_text(text + "names: {2: triangle, 0: bar, 1: ellipse}", encoding="utf-8-sig")
    assert read_data(dataset.parent) == plain


def test_words():
    words = ["lr0=1e-3", "runs/a=b/m.yaml", "cache=ram", "val=false", "freeze=[0, 1]", "time=None"]
    settings = {"lr0": 0.001, "cache": "ram", "val": False, "freeze": [0, 1], "time": None}
    assert parse_words(words) == ("runs/a=b/m.yaml", settings)


def test_option_errors_come_before_torch():
    code = "import sys, tfexport\ntry: tfexport.train('yolo11n', data='missing.yaml')\n"
    code += "except ValueError: print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
