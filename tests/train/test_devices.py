import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import msjax
from tests.helpers import assert_close, golden_batches, model_path, python

pytestmark = pytest.mark.usefixtures("quick_compile")


def whole(name):
    return tuple(map(np.concatenate, zip(*golden_batches(name), strict=True)))


@pytest.mark.parametrize("name", ["lenet_momentum", "mlp_dropout", "text_lstm"])
def test_four_devices_give_the_numbers_of_one(name):
    mesh, data = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu")), whole(name)
    results = []
    for model in msjax.load(model_path(name), mesh=mesh), msjax.load(model_path(name)):
        loss = model.train_step(*golden_batches(name)[0])
        results.append(
            (loss, model.fit(data, validation=data), model.predict(data[0]), dict(model.variables))
        )
    assert len(results[0][0].sharding.device_set) == 4
    assert_close(*results)


def test_two_processes_give_the_numbers_of_one(tmp_path):
    path, data = model_path("mlp_bn1d"), whole("mlp_bn1d")
    np.savez(tmp_path / "data.npz", *data)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def work(index):
        worker = Path(__file__).with_name("distributed_worker.py")
        return python(worker, port, index, path, tmp_path / "data.npz", tmp_path / "trained.ms")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(work, range(2)):
            assert result.returncode == 0, result.stderr
    alone = msjax.load(path)
    alone.fit(data, 2)
    assert_close(dict(msjax.load(tmp_path / "trained.ms").variables), dict(alone.variables))
