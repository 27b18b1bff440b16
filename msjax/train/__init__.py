"""`Model`, its training loop, and the batches that feed it."""

from msjax.train.model import Model, load

__all__ = ["Model", "load"]
