"""Time msjax beside stock JAX, PyTorch and MindSpore Lite, after checking that they agree."""

import argparse
import json
import os
from pathlib import Path

import flax
import jax
import numpy as np
import torch

from benchmarks import inference, kernel_cases, kernels, report, startup, training

SUITES = "kernels", "training", "inference", "startup", "random"
TEST_DATA = os.environ.get("MSJAX_TEST_DATA")


def arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=SUITES[:-1], help="default: all but random")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="rows that contain one of these")
    add("--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    add("--mode", choices=["jit", "eager", "scan"], default="jit", help="how kernels are called")
    add("--count", type=int, default=40, help="how many random shapes")
    add("--seed", type=int, default=0, help="for the random shapes")
    add(
        "--models",
        type=Path,
        default=TEST_DATA and Path(TEST_DATA, "large"),
        help="a folder with NAME/model.ms and NAME/infer.ms for the three convolutional networks",
    )
    add(
        "--lite-python",
        default=os.environ.get("MSJAX_LITE_PYTHON"),
        help="a Python that has mindspore-lite",
    )
    add("--json", type=Path, help="write all figures here")
    add("--chart", type=Path, help="draw the ratios in this image")
    return parser.parse_args()


def run_kernels(cases, options, dtype):
    times = [f"{name}, ms" for name in ("msjax", "stock", "PyTorch")]
    report.header([dtype, "shape"], [*times, "vs stock", "vs PyTorch", "compile, s", "peak MiB"])
    rows = []
    for case in cases:
        if any(text in f"{case.family} {case.label}" for text in options.only):
            rows.append(kernels.measure(case, dtype, options.mode))
            report.show_kernel(rows[-1])
            jax.clear_caches()
    if rows:
        report.show_summary(rows)
    return rows


def run_models(measure, files, *rest):
    report.header(["workload", "contender"], ["ms", "compile, s", "peak MiB", "speed"])
    rows = []
    for name, path in files.items():
        rows.append(measure(name, path, *rest))
        report.show_model(rows[-1])
    return rows


def run_startup(files):
    host = ["host time of a step, µs", "of a bare `jit` call, µs"]
    report.header(["file"], ["first step, s", "from the cache, s", *host])
    rows = [startup.measure(name, path) for name, path in files.items()]
    for name, *figures in map(dict.values, rows):
        report.line(name, *map(report.number, figures))
    return rows


def run(suite, options):
    """The suite's rows, by the title of their table."""
    names = [name for name in training.INPUT_SHAPES if any(text in name for text in options.only)]

    def files(file):
        paths = {name: options.models / name / file for name in names if options.models}
        return {name: path for name, path in paths.items() if path.exists()}

    if suite in ("kernels", "random"):
        rng = np.random.default_rng(options.seed)
        drawn = [kernel_cases.random_case(rng) for _ in range(options.count)]
        cases = drawn if suite == "random" else kernel_cases.CASES
        return {f"{suite} {dtype}": run_kernels(cases, options, dtype) for dtype in options.dtype}
    if suite == "training":
        return {suite: run_models(training.measure, dict.fromkeys(names) | files("model.ms"))}
    if suite == "startup" and files("model.ms"):
        return {suite: run_startup(files("model.ms"))}
    if suite == "inference" and files("infer.ms") and options.lite_python:
        return {suite: run_models(inference.measure, files("infer.ms"), options.lite_python)}
    print(f"\nSkipped {suite}: it needs --models{' and --lite-python' * (suite == 'inference')}.")
    return {}


def main():
    options = arguments()
    versions = {module.__name__: module.__version__ for module in (jax, flax, torch)}
    setup = versions | {"device": jax.devices()[0].device_kind, "cores": os.cpu_count()}
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    results = {"setup": setup | {"mode": options.mode}}
    for suite in options.suite:
        results |= run(suite, options)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
