"""Real files reproduce what MindSpore computed."""

import gzip

import numpy as np
import pytest

import msjax
from tests.helpers import MODELS, about, assert_close, golden, golden_batches, model_path, outside


@pytest.mark.parametrize(
    "name", ["lenet_momentum", "conv_variants", "pools_same", "lstm_raw_bidir"]
)
def test_three_steps(name):
    model, want, tolerance = (
        msjax.load(model_path(name)),
        golden(name),
        about(MODELS / name)["tolerance"],
    )
    losses = [np.mean(model.train_step(*batch)) for batch in golden_batches(name)]
    assert_close(np.array(losses), want["loss"], tolerance)
    after = {key.removeprefix("after/"): value for key, value in want.items() if "after/" in key}
    assert_close({key: model.variables[key] for key in after}, after, tolerance)


def test_lenet_learns_fashion_mnist():
    def part(name):
        def read(kind, header):
            data = outside("MSJAX_FASHION_MNIST", f"{name}-{kind}-ubyte.gz").read_bytes()
            return np.frombuffer(gzip.decompress(data), np.uint8, offset=header)

        images = read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255)
        return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))), read("labels-idx1", 8)

    model = msjax.load(outside("MSJAX_TEST_DATA", "upstream", "lenet_tod.ms"))
    model.fit(part("train"), epochs=2)
    assert model.evaluate(part("t10k"))["accuracy"] >= 0.8
