"""Runs each example on small generated data: in this process, which saves the imports, and under torchrun."""

import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.cifar import trust, write_archive

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
TRAIN, VALIDATION = 800, 101  # An odd number, so that two ranks cannot have equal shares.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def launch(*command, cwd):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    env = {**os.environ, **loopback, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE) as process:
        try:
            printed, _ = process.communicate(timeout=600)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert process.returncode == 0, printed
    return printed


@pytest.fixture
def torchrun(tmp_path):
    def run(script, *arguments):
        return launch(*TORCHRUN, "--nproc_per_node=2", EXAMPLES / script, *arguments, cwd=tmp_path)

    return run


@pytest.fixture
def python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["synthetic.py", str(folder), f"--train={TRAIN}", f"--validation={VALIDATION}"])
        runpy.run_path(str(EXAMPLES / "synthetic.py"), run_name="__main__")
    return folder


def result(printed):
    """The last accuracy, and the number of samples that it covers."""
    correct, seen = map(int, re.findall(r"accuracy [\d.]+ \((\d+) of (\d+)\)", printed)[-1])
    return correct / seen, seen


def test_demo(torchrun, tmp_path):
    printed = torchrun("demo.py", "--pictures=804", "--epochs=4")
    accuracy, seen = result(printed)
    assert accuracy > 0.8 and seen == 201
    assert "on 2 rank(s)" in printed and printed.count("samples/s") == 4
    with Image.open(tmp_path / "out/demo/batch.png") as picture:
        assert picture.size == (8 * 34 + 2, 4 * 34 + 2) and len(picture.getcolors(1 << 20)) > 1000


@pytest.fixture
def cifar(tmp_path):
    """An archive in which each class is a colour."""
    random = np.random.default_rng(0)
    colours = random.integers(0, 200, (10, 1, 1, 3))

    def split(count):
        labels = random.integers(10, size=count)
        return (colours[labels] + random.integers(0, 56, (count, 32, 32, 3))).astype(np.uint8), labels.tolist()

    return write_archive(tmp_path / "cifar", "CIFAR10", split(500), split(VALIDATION), unpack=True)


SMALL_CIFAR = ["settings.root=cifar", "settings.width=8", "settings.epochs=3", "data.train.loader.batch_size=16"]


@pytest.mark.parametrize("torchvision", [False, True])
def test_cifar(python, cifar, monkeypatch, torchvision):
    trust(monkeypatch.setattr, cifar)
    accuracy, seen = result(python("train_cifar.py", *SMALL_CIFAR, f"settings.torchvision={torchvision}"))
    assert accuracy > 0.8 and seen == VALIDATION


def test_cifar_with_torchvision_on_two_ranks(torchrun, cifar, tmp_path):
    script = tmp_path / "trusting.py"
    script.write_text(
        "import runpy, sys, tests.cifar\n"
        f"tests.cifar.trust(setattr, {str(cifar)!r})\n"
        f"sys.path.insert(0, {str(EXAMPLES)!r})\n"
        "runpy.run_module('train_cifar', run_name='__main__')\n"
    )
    accuracy, seen = result(torchrun(script, *SMALL_CIFAR, "settings.torchvision=true"))
    assert accuracy > 0.8 and seen == VALIDATION


def test_timm_on_two_ranks(torchrun, tmp_path):
    pytest.importorskip("timm")
    for number in range(150):
        (folder := tmp_path / ("val" if number < 21 else "train") / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (50, 40), ("red", "green")[number % 2]).save(folder / f"{number}.jpg")
    printed = torchrun("train_timm.py", ".", "--model=test_resnet", "--size=32", "--batch-size=8", "--epochs=6")
    accuracy, seen = result(printed)
    assert accuracy > 0.8 and seen == 21 and "batched: RandAugment" in printed


def test_a_mistaken_override_is_named(python, capsys):
    with pytest.raises(SystemExit):
        python("train_cifar.py", "data.train.loader.bach_size=8")
    assert "bach_size" in capsys.readouterr().err


def small_resnet(root, checkpoint):
    """The 101 validation records are trained on too, to keep the epochs short."""
    settings = f"model=resnet18 classes=4 size=32 resize=36 epochs=2 warmup_epochs=1 checkpoint={checkpoint}".split()
    train = [f"data.train.source.path={root}/validation-*", "data.train.loader.batch_size=24"]
    return [f"settings.root={root}", *(f"settings.{setting}" for setting in settings), *train]


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN's gradients differ from run to run")
def test_imagenet_resumes_inside_an_epoch_to_the_same_weights(python, data):
    whole = python("train_imagenet.py", *small_resnet(data / "shapes", "whole.pt"))
    arguments = small_resnet(data / "shapes", "resumed.pt")
    assert "accuracy" not in python("train_imagenet.py", *arguments, "settings.stop_after=3")
    stopped = torch.load("resumed.pt")["model"]
    resumed = python("train_imagenet.py", *arguments)
    assert resumed == "resuming in epoch 0, after 72 samples\n" + whole
    weights = torch.load("resumed.pt")["model"]
    torch.testing.assert_close(weights, torch.load("whole.pt")["model"], rtol=0, atol=0)
    assert not torch.equal(weights["fc.weight"], stopped["fc.weight"])


@pytest.mark.s3
def test_imagenet_on_s3_resumes_on_two_ranks(python, torchrun, data, bucket):
    arguments = small_resnet(bucket.upload(data / "shapes", "shapes/").rstrip("/"), "checkpoint.pt")
    python("train_imagenet.py", *arguments, "settings.stop_after=1")
    printed = torchrun("train_imagenet.py", *arguments)
    assert "resuming in epoch 0, after 24 samples" in printed and result(printed)[1] == VALIDATION
    # One step of 24, then one of 48 in the rest of that epoch, and two in the next.
    assert torch.load("checkpoint.pt")["model"]["bn1.num_batches_tracked"] == 4


def test_several_readers(python, data):
    printed = python("several_readers.py", f"settings.root={data}", "settings.devices=[cpu, cpu]")
    counts = np.array([json.loads(found) for found in re.findall(r"by class (.*)", printed)])
    by_reader = counts.reshape(2, 2, 2, 4).sum(3)  # Epoch, device, reader.
    assert (by_reader.sum(2) == TRAIN).all() and (by_reader > 0).all()
    assert by_reader.sum(1).tolist() == [[2 * TRAIN * 3 // 4, 2 * TRAIN // 4]] * 2


def test_tabular(python, data):
    printed = python("train_tabular.py", f"settings.root={data}/clicks", "data.train.loader.batch_size=32")
    accuracy, seen = result(printed)
    assert accuracy > 0.85 and seen == VALIDATION


@pytest.mark.skipif(not find_spec("lightning"), reason="Lightning is not installed")
def test_lightning(torchrun, data, monkeypatch):
    if torch.cuda.device_count() == 1:  # Lightning wants a GPU for each rank, or none.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = torchrun("train_lightning.py", f"settings.root={data}/shapes", "data.train.loader.batch_size=20")
    accuracy, steps = re.findall(r"accuracy ([\d.]+) after (\d+) steps", printed)[-1]
    correct = float(accuracy) * VALIDATION
    assert float(accuracy) > 0.8 and correct == pytest.approx(round(correct), abs=0.01)
    assert int(steps) == 5 * TRAIN // 40


@pytest.mark.skipif(not os.environ.get("DALI_TORCH_TEST_TF_PYTHON"), reason="DALI_TORCH_TEST_TF_PYTHON is not set")
def test_tensorflow(data, tmp_path):
    interpreter = os.path.abspath(os.environ["DALI_TORCH_TEST_TF_PYTHON"])
    printed = launch(interpreter, EXAMPLES / "train_tensorflow.py", f"settings.root={data}/shapes", cwd=tmp_path)
    accuracy, seen = result(printed)
    assert accuracy > 0.6 and seen == VALIDATION
