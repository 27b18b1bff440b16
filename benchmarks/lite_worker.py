"""Runs MODEL.ms on INPUT.npy in MindSpore Lite, CALLS times for each line of its input.

This script is for Python 3.7. It answers each line with the last output, as JSON.
"""

import json
import os
import sys

import mindspore_lite as lite
import numpy as np

path, data, calls = sys.argv[1:]
context = lite.Context()
context.target = ["cpu"]
context.cpu.thread_num = len(os.sched_getaffinity(0))
model = lite.Model()
model.build_from_file(path, lite.ModelType.MINDIR_LITE, context)
inputs, x = model.get_inputs(), np.load(data)
for _ in sys.stdin:
    for _ in range(int(calls)):
        inputs[0].set_data_from_numpy(x)
        y = model.predict(inputs)[0].get_data_to_numpy()
    print(json.dumps(y.tolist()), flush=True)
