import os

import numpy as np
import pytest

from msjax import schema
from tests.helpers import MODELS, Builder, model_path


@pytest.mark.parametrize(
    "path", sorted(MODELS.glob("*/*.ms")), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_files_survive_a_round_trip(path):
    file = schema.read(path)
    assert schema.read(schema.to_bytes(file)) == file


def test_reads_what_the_converter_wrote():
    file = schema.read(model_path("lenet_momentum"))
    image = file.tensors[file.inputs[0]]
    assert (file.version, image.name, image.dims) == (
        "MindSpore Lite 2.0.0",
        "inputs0",
        (8, 28, 20, 1),
    )
    rate = next(tensor for tensor in file.tensors if tensor.name == "learning_rate")
    assert rate.array() == np.float32(0.03)


def test_rare_fields_and_odd_names_survive():
    graph = Builder()
    file = graph.file(graph.node("Abs", graph.constant([1.0], name="\udcff\x1b[2J")))
    quantised = schema.Tensor(
        quant_params=({"scale": 0.25, "inited": True},),
        quant_clusters=(0.5,),
        external_data=({"location": "weights.bin", "length": 7},),
        weight_quant_compress_type="FSE",
    )
    again = schema.read(schema.to_bytes(file._replace(tensors=(*file.tensors, quantised))))
    assert again.tensors[:2] == file.tensors
    assert again.tensors[2].quant_params[0].items() >= {"scale": 0.25, "numBits": 8}.items()
    assert again.tensors[2].external_data[0]["location"] == "weights.bin"
    assert schema.read(schema.to_bytes(again)) == again


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.ms"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.ms"):
        schema.write(schema.read(model_path("mlp_bce")), path)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model.ms", b"old")]
