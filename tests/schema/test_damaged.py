import contextlib
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import msjax
from msjax import MsjaxError, schema
from tests.helpers import Builder, model_path, outside

SOUND = model_path("wired_lstm_split").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite model; convert it .* --fmk=TFLITE"),
        (b"\x08\x07\x12\x07pytorch", "ONNX model; convert it .* --fmk=ONNX"),
        (b"\n\x050.1.1\x12\tMindSpore", "MindIR model; convert it .* --fmk=MINDIR"),
        (SOUND[:4] + bytes(4) + SOUND[8:], "before MSL2; convert its source again"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "lacks the MSL2 identifier"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named(tmp_path, content, message):
    (tmp_path / "model.ms").write_bytes(content)
    with pytest.raises(MsjaxError, match=rf"model\.ms: .*{message}"):
        msjax.load(tmp_path / "model.ms")


def test_a_real_file_from_before_msl2():
    with pytest.raises(MsjaxError, match="before MSL2"):
        msjax.load(outside("MSJAX_TEST_DATA", "upstream", "retinaface_schema_1_0.ms"))


@given(st.integers(0, len(SOUND) - 8))
def test_a_truncated_file_is_refused(length):
    with pytest.raises(MsjaxError):
        schema.read(SOUND[:length])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(8, len(SOUND) - 1), st.integers(0, 255)), min_size=1))
def test_corruption_raises_nothing_but_our_error(changes):
    content = bytearray(SOUND)
    for position, value in changes:
        content[position] = value
    with contextlib.suppress(MsjaxError):
        assert msjax.load(content).outputs


def chain():
    graph = Builder()
    first = graph.node("AddFusion", graph.input("x", (2,)), graph.constant([1.0, 2.0], "w"))
    return graph.file(graph.node("Abs", first))


def changed(file, field, index, **changes):
    items = list(getattr(file, field))
    items[index] = items[index]._replace(**changes)
    return file._replace(**{field: tuple(items)})


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (changed(chain(), "nodes", 0, inputs=(0, 99)), "node 'AddFusion-0' refers to tensor 99"),
        (changed(chain(), "nodes", 0, inputs=(0, 3)), "has a cycle"),
        (changed(chain(), "nodes", 0, inputs=(0,)), "node 'AddFusion-0': AddFusion: takes"),
        (changed(chain(), "nodes", 0, outputs=(3,)), "and so does another"),
        (changed(chain(), "nodes", 1, primitive=None), "has no primitive"),
        (changed(chain(), "tensors", 1, dims=(3,)), "'w' holds 8 bytes"),
        (changed(chain(), "tensors", 1, dims=(-1, -2)), "'w' holds 8 bytes"),
        (changed(chain(), "tensors", 1, data=None), "has no value"),
        (changed(chain(), "tensors", 0, dims=(2**30, 2**30)), "the limit is"),
        (changed(chain(), "tensors", 0, dims=(1,) * 9), "rank 9"),
        (chain()._replace(outputs=(7,)), "the graph refers to tensor 7"),
        (chain()._replace(outputs=None), "no output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_graphs(file, message):
    with pytest.raises(MsjaxError, match=message):
        msjax.load(schema.to_bytes(file))


def test_a_list_that_claims_billions_of_entries():
    content = schema.to_bytes(changed(chain(), "nodes", 0, inputs=(0, 1, 0, 1, 0)))
    content = content.replace(struct.pack("<6I", 5, 0, 1, 0, 1, 0), b"\xff" * 24)
    with pytest.raises(MsjaxError, match="inputIndex claims 4,294,967,295 entries"):
        schema.read(content)


@pytest.mark.parametrize("decides_a_shape", [False, True])
def test_an_absurd_size_is_refused_before_it_is_allocated(decides_a_shape):
    graph = Builder()
    x = graph.input("x", (2,))
    huge = graph.node("Fill", graph.constant([1]), graph.constant([2**30, 2**10]))
    last = graph.node("Reshape", x, huge) if decides_a_shape else graph.node("AddFusion", x, huge)
    with pytest.raises(MsjaxError, match=r"node 'Fill-0': an output of shape .* is over"):
        msjax.load(graph.bytes(last)).predict(np.ones(2))


def test_one_error_lists_all_that_is_unsupported():
    graph = Builder()
    tensor = graph.node("Mfcc", graph.node("Switch", graph.node("Mfcc", graph.input("x", (2,)))))
    file = changed(graph.file(tensor), "tensors", 0, enable_huffman_code=True)
    with pytest.raises(
        MsjaxError, match=r"Mfcc nodes \(2\), Switch nodes \(1\), quantised tensors"
    ):
        msjax.load(schema.to_bytes(file))


def test_loading_does_not_copy_the_weights(tmp_path):
    graph, path = Builder(), tmp_path / "large.ms"
    weights = graph.constant(np.ones(5_000_000, np.float32), "w")
    path.write_bytes(graph.bytes(graph.node("AddFusion", graph.input("x", (1,)), weights)))
    load = msjax.load
    tracemalloc.start()
    load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size
