"""msjax beside its peers. Run `python -m benchmarks --help` in a clone."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would print between the rows
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave PyTorch some of a GPU
