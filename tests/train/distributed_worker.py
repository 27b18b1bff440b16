"""One of two processes: python distributed_worker.py PORT INDEX MODEL DATA OUTPUT"""

import sys

import jax
import numpy as np

import msjax

if __name__ == "__main__":
    port, index, path, data, output = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    model = msjax.load(path, mesh=jax.make_mesh((2,), ("batch",)))
    arrays = tuple(np.load(data).values())
    model.fit(arrays, 2, validation=arrays)
    model.save(output)
