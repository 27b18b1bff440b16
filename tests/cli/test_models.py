import gzip
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import msjax
from msjax import MsjaxError
from msjax.cli import data
from msjax.schema import TensorSpec
from msjax.schema.summary import summarise
from msjax.train.files import prepare_images, read_arrays
from tests.helpers import Builder, assert_close, model_path, python

pytestmark = pytest.mark.usefixtures("quick_compile")

LENET = model_path("lenet_momentum")
IMAGES = np.random.default_rng(0).integers(256, size=(20, 24, 16), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10
PREPARE = "--scale", "1/255", "--pad", "2"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for part in "train", "t10k":
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
        (tmp_path / f"{part}-labels.idx1-ubyte").write_bytes(idx(LABELS))
    np.savez(tmp_path / "scaled.npz", x=IMAGES / 255, y=LABELS)
    np.savez(tmp_path / "floats.npz", x=np.float32(IMAGES), y=LABELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))  # shared by a worker
    return tmp_path


def command(*arguments):
    return python("-m", "msjax", *arguments)


def test_train_interrupt_resume_evaluate_export_and_run(folder):
    # A test runner in the background hands down an ignored SIGINT.
    start = "from signal import *; signal(SIGINT, default_int_handler); import msjax.__main__"
    train = [sys.executable, "-c", start, "train", LENET, ".", *PREPARE, "-o", "out.ms"]
    with subprocess.Popen(
        [*train, "--epochs", "1000000", "--learning-rate", "0.001"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 2"))
        process.send_signal(signal.SIGINT)
        process.communicate()
    done = msjax.load("out.ms").epoch
    assert (process.returncode, done >= 2) == (130, True)
    assert os.listdir(folder.parent / "cache" / "msjax")

    resumed = command(
        "train", "out.ms", ".", *PREPARE, "-o", "out.ms", "--force", "--validation", "."
    )
    assert f"epoch {done + 1}  loss" in resumed.stderr
    assert command("export", "out.ms", "-o", "deploy.ms").returncode == 0
    ran = command("run", "deploy.ms", ".", *PREPARE, "-o", "logits.npy")
    assert ran.stderr == "predicted from t10k-images-idx3-ubyte.gz [20, 24, 16]\n"
    logits = msjax.load("out.ms").predict(np.pad(IMAGES / 255, ((0, 0), (2, 2), (2, 2)))[..., None])
    assert_close(np.load("logits.npy"), logits)
    evaluated = command("eval", "out.ms", ".", *PREPARE, "--json")
    assert "on t10k-images-idx3-ubyte.gz [20, 24, 16], t10k-labels" in evaluated.stderr
    measures = json.loads(evaluated.stdout)
    assert measures["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == LABELS))


def test_a_terminated_training_is_saved(folder):
    train = [sys.executable, "-m", "msjax", "train", LENET, ".", "--scale", "1", "--pad", "2"]
    options = "--learning-rate", "0", "--epochs", "1000000", "-o", "out.ms"
    with subprocess.Popen(
        [*train, *options], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 2"))
        process.terminate()
        assert "saved the training so far" in process.communicate()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", LENET, ".", "-o", "out.ms", "--batch-size", "64"), "--virtual-batch"),
        (("inspect", "absent.ms"), "absent.ms: No such file"),
        (("export", LENET), "Missing option"),
        (("export", LENET, "-o", "t10k-labels.idx1-ubyte"), "pass --force"),
        (("train", LENET, ".", "-o", "scaled.npz"), "to resume, give it as the model"),
        (("train", LENET, ".", "-o", "e{epoch}.ms"), "give one file's name"),
        (
            ("train", LENET, ".", *PREPARE, "--validation", "scaled.npz", "-o", "o.ms"),
            "scaled already",
        ),
        (
            ("eval", LENET, "floats.npz", "--pad", "2"),
            "floats.npz[x]: input 'inputs0' takes floats",
        ),
        (("eval", LENET, ".", "--scale", "255"), "did you mean 1/255"),
        (("eval", LENET, "."), "pass --scale 1/255"),
        (("eval", model_path("resnet_bn"), ".", *PREPARE), "3 channels, and these have 1"),
        (
            ("eval", LENET, ".", "--scale", "1"),
            "takes shape [N, 28, 20, 1], got [20, 24, 16, 1]; pad",
        ),
    ],
)
def test_a_mistake_gives_one_line(folder, arguments, message):
    result = command(*arguments)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (2, True), line


def test_inspect_needs_no_jax():
    result = python("-X", "importtime", "-m", "msjax", "inspect", LENET, "--json")
    found = json.loads(result.stdout)
    assert "jaxlib" not in result.stderr
    assert (found["kind"], found["optimizers"], found["unsupported"]) == (
        "training",
        {"ApplyMomentum": 7},
        [],
    )
    assert found["learning_rate"] == pytest.approx(0.03)
    assert {"name": "0.weight", "dtype": "float32", "shape": [4, 5, 5, 1]} in found["variables"]


def test_a_brief_inspection_ends_with_the_outputs():
    lines = command("inspect", LENET, "--brief").stdout.splitlines()
    assert (lines[-2].split()[0], lines[-1].split()[-1]) == ("outputs", "[1]")


def test_inspect_shows_the_network_alone():
    found = json.loads(command("inspect", model_path("unet_resize"), "--forward", "--json").stdout)
    assert [each["shape"] for each in found["outputs"]] == [[2, 2, 14, 10]]
    assert len(found["inputs"]) == 1
    kinds = {node["primitive"] for node in found["nodes"]}
    assert {"Resize", "Conv2DFusion"} <= kinds
    used = {*node["variables"] for node in found["nodes"]}
    assert used == {each["name"] for each in found["variables"]}
    assert not any("Grad" in kind or "Backprop" in kind for kind in kinds)


def test_text_from_a_file_stays_text(folder):
    graph = Builder()
    (folder / "odd.ms").write_bytes(
        graph.bytes(graph.node("Mfcc", graph.input("[red]\x1b[2J\n", (2,))))
    )
    shown = command("inspect", "odd.ms").stdout
    assert r"[red]\x1b[2J\n" in shown
    assert "unsupported: Mfcc nodes (1)" in shown


SPECS = TensorSpec((4, 24, 16), "float32", name="image"), TensorSpec((4,), "int32", name="class")


def arrays(paths, split="train", specs=SPECS):
    return [each.array for each in read_arrays(paths.split(), specs, split)]


def test_every_format_gives_the_same_arrays(folder):
    np.savez("named.npz", **{"class": LABELS, "image": IMAGES})
    np.savez_compressed("labels_first.npz", y=LABELS, x=IMAGES)
    np.savez("keras.npz", x_test=IMAGES[:1], y_test=LABELS[:1], x_train=IMAGES, y_train=LABELS)
    sizes = {"val": 1, "test": 2, "train": 20}
    parts = {f"X_{n}": IMAGES[:k] for n, k in sizes.items()}
    np.savez("sklearn.npz", **parts, **{f"y_{n}": LABELS[:k] for n, k in sizes.items()})
    assert {n: len(arrays("sklearn.npz", n)[0]) for n in sizes} == sizes
    parts = {"train_labels": LABELS, "train_images": IMAGES}
    np.savez("med.npz", val_images=IMAGES[:1], val_labels=LABELS[:1], **parts)
    np.savez("masks_first.npz", masks=LABELS, x=IMAGES)
    np.savez("images_last.npz", digits=LABELS, images=IMAGES)
    np.save("images.npy", IMAGES)
    np.float32(IMAGES).tofile("input1.bin")
    np.int32(LABELS).tofile("input2.bin")
    for paths in (
        ".",
        "named.npz",
        "labels_first.npz",
        "keras.npz",
        "sklearn.npz",
        "med.npz",
        "masks_first.npz",
        "images_last.npz",
        "input",
        "images.npy input2.bin",
    ):
        assert_close(arrays(paths), (IMAGES, LABELS), 0)


def test_a_split_may_hold_several_inputs(folder):
    np.savez("three.npz", y_train=[3], ids_train=[1], mask_train=[2], ids_test=[0])
    assert_close(arrays("three.npz", specs=(*SPECS, SPECS[1])), list(np.array([[1], [2], [3]])), 0)


@pytest.mark.parametrize(("held", "absent"), [("images", "labels"), ("labels", "images")])
def test_half_a_split_is_not_paired_with_another(folder, held, absent):
    (folder / f"val-{held}-idx-ubyte").write_bytes(idx(LABELS))
    with pytest.raises(MsjaxError, match=f"one file like val-{absent}"):
        arrays(".", "val")


@pytest.mark.parametrize(("held", "wanted"), [("train", "val"), ("test", "train")])
def test_one_split_does_not_stand_in_for_another(folder, held, wanted):
    np.savez("one.npz", **{f"x_{held}": IMAGES, f"y_{held}": LABELS})
    with pytest.raises(MsjaxError, match=f"but not x_{wanted}"):
        read_arrays(["one.npz"], SPECS, wanted)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut", idx(IMAGES)[:-1], "its header says"),
        ("cut.gz", gzip.compress(idx(IMAGES))[:-30], "truncated"),
        ("cut.npz", b"PK\3\4 and no more", "truncated"),
        ("cut.npy", b"\x93NUMPY\1\0\xff", "EOF"),
        ("odd.bin", bytes(10), "no whole number"),
        ("bytes.bin", IMAGES.tobytes(), "read as the float32"),
        ("table.csv", b"1,2,3\n", "expected a .npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_data_files(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(MsjaxError, match=f"{name}: .*{message}"):
        read_arrays([name], SPECS)


@pytest.mark.parametrize(
    "arguments",
    [("export",), ("run", LENET), ("train", LENET), ("train", LENET, ".", "--validation")],
)
def test_an_output_never_replaces_what_it_is_made_from(folder, arguments):
    (folder / "own.npz").write_bytes(b"kept")
    result = command(*arguments, "own.npz", "-o", folder / "own.npz", "--force")
    assert (result.returncode, "made from" in result.stderr) == (2, True)
    assert (folder / "own.npz").read_bytes() == b"kept"


def test_the_best_epoch_is_kept_and_patience_ends_training(folder):
    np.savez("wrong.npz", x=IMAGES, y=(LABELS + 1) % 10)
    options = "--validation", "wrong.npz", "--epochs", "500", "--patience", "2", "--best", "best.ms"
    log = command("train", LENET, ".", *PREPARE, *options, "-o", "last.ms").stderr
    losses = [float(line.split("val_loss")[1].split()[0]) for line in log.splitlines()]
    best, last = (
        json.loads(command("inspect", f, "--json").stdout) for f in ("best.ms", "last.ms")
    )
    assert best["progress"]["epoch"] == np.argmin(losses) + 1 == last["progress"]["epoch"] - 2


def test_a_resumed_training_says_if_it_began_with_better_weights(folder):
    np.savez("wrong.npz", x=IMAGES, y=(LABELS + 1) % 10)
    command("train", LENET, ".", *PREPARE, "--epochs", "30", "-o", "good.ms")
    options = "--validation", ".", "--lr", "0.1", "-o", "bad.ms"
    said = command("train", "good.ms", "wrong.npz", *PREPARE, *options).stdout
    assert "the starting weights had" in said
    assert "learning to predict wrong.npz[y]" in said


def test_validating_on_the_training_arrays_is_pointed_out(folder):
    options = "--pad", "2", "--validation", "scaled.npz", "-o", "out.ms"
    assert "training arrays" in command("train", LENET, "scaled.npz", *options).stderr


def test_a_loss_of_nan_fails_in_valid_json(folder):
    np.savez("nan.npz", x=np.full((10, 7), np.nan), y=np.zeros(10, int))
    arguments = "eval", model_path("mlp_bn1d"), "nan.npz", "--json"
    result = python("-W", "default::UserWarning", "-m", "msjax", *arguments)
    assert "first in sample 0" in result.stderr
    assert (result.returncode, json.loads(result.stdout)["loss"]) == (1, "NaN")


@pytest.mark.parametrize("shape", [(24, 16), (24, 16, 1), (1, 24, 16), (1, 24, 16, 1)])
def test_a_single_image_is_a_batch_of_one(shape):
    got = prepare_images(IMAGES[0].reshape(shape), TensorSpec((8, 28, 20, 1), "float32"), 1, 2)
    assert_close(got, np.pad(IMAGES[0], 2)[None, ..., None], 0)


@pytest.mark.parametrize(("channels", "is_image"), [(1, True), (256, False)])
def test_targets_that_are_images_are_prepared_too(folder, channels, is_image):
    np.save("x.npy", IMAGES)
    specs = [TensorSpec((8, 28, 20, count), "float32") for count in (1, channels)]
    x, targets = data.read(["x.npy"] * 2, specs, "train", 1 / 255, 2).arrays
    assert_close(targets, x if is_image else IMAGES, 0)


@pytest.mark.parametrize(("spread", "factor"), [(1 / 100, 1), (1.01, 1 / 255)])
def test_beside_targets_in_bytes_only_unscaled_inputs_are_scaled(folder, spread, factor):
    np.save("x.npy", x := np.float32(spread) * IMAGES - 0.5)
    np.save("y.npy", IMAGES)
    specs = [TensorSpec((8, 24, 16, 1), "float32")] * 2
    got = data.read(["x.npy", "y.npy"], specs, "train", 1 / 255, 0).arrays
    assert_close(got, (factor * x[..., None], IMAGES[..., None] / 255))


@pytest.mark.parametrize(
    ("name", "loss"),
    [("mlp_adamw", "SoftmaxCrossEntropyWithLogits"), ("lstm_raw_bidir", "MSELoss")],
)
def test_inspect_knows_the_loss_and_the_rate(name, loss):
    found = summarise(msjax.schema.read(model_path(name)), ())
    rate = msjax.load(model_path(name)).learning_rate
    assert (found["losses"], found["learning_rate"]) == ([loss], rate)


def test_validation_takes_a_share_and_a_steep_decay_is_pointed_out(folder):
    options = "--validation", "20%", "--decay", "1e-4"
    result = command("train", LENET, ".", *PREPARE, "-o", "out.ms", *options)
    assert result.returncode == 0
    assert "val_loss" in result.stderr
    assert "no weight decay" in result.stderr


def test_a_table_of_mixed_types_is_named(folder):
    table = np.array([[0.5, True]], object)
    np.save("table.npy", table)
    np.savez("table.npz", x=table, y=[1])
    for path, name in ("table.npy", "it"), ("table.npz", "'x'"):
        with pytest.raises(MsjaxError, match=f"{name} holds Python objects.*to_numpy"):
            read_arrays([path], [])
