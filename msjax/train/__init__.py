"""`Model`, its training loop, its callbacks, and the batches and files that feed it."""

from msjax.train.callbacks import Checkpoint, EarlyStopping, StepDecay
from msjax.train.model import Model, load

__all__ = ["Checkpoint", "EarlyStopping", "Model", "StepDecay", "load"]
