"""Runs each NAME.ms of a folder on NAME.in.npz in MindSpore Lite, and writes NAME.out.npz.

The arguments are the folder and the number of threads.
This script is for Python 3.7. Each file gets its own process, since a bad one crashes Lite.
"""

import multiprocessing
import sys
from pathlib import Path

import mindspore_lite as lite
import numpy as np


def run(path, threads):
    context = lite.Context()
    context.target = ["cpu"]
    context.cpu.thread_num = threads
    model = lite.Model()
    model.build_from_file(str(path), lite.ModelType.MINDIR_LITE, context)
    inputs, arrays = model.get_inputs(), np.load(path.with_suffix(".in.npz"))
    for tensor, array in zip(inputs, arrays.values()):
        tensor.set_data_from_numpy(np.ascontiguousarray(array))
    outputs = [tensor.get_data_to_numpy() for tensor in model.predict(inputs)]
    np.savez(path.with_suffix(".out.npz"), *outputs)


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.ms"):
        process = multiprocessing.Process(target=run, args=(path, int(sys.argv[2])))
        process.start()
        process.join()
