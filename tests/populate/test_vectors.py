"""MindSpore Lite's own kernel test data."""

import json

import numpy as np

from msjax.populate import populate
from msjax.schema import Primitive
from tests.helpers import assert_close, outside


def test_all_vectors():
    folder = outside("MSJAX_TEST_DATA", "vectors")
    cases = json.loads((folder / "cases.json").read_text())
    assert cases
    for case in cases:
        op = populate(Primitive(case["primitive"], **case["attributes"]))
        with np.load(folder / case["file"]) as file:
            inputs, want = (
                [file[f"{kind}{i}"] for i in range(12) if f"{kind}{i}" in file]
                for kind in ("in", "out")
            )
            after = {i: file[f"in{i}_after"] for i in range(12) if f"in{i}_after" in file}
        assert_close((op(*inputs), op.updates(*inputs)), (want, after), case["tolerance"])
