"""The training loop: many steps in each XLA call, while the host prepares the next ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.train.batches import Chunk
from msjax.train.placement import Placement

type Step = Callable[[Any, Sequence[Array]], tuple[Any, Array, Array]]


class Progress(NamedTuple):
    """What some steps did. If `diverged`, the step after them was not finite."""

    state: Any
    losses: np.ndarray
    accuracies: np.ndarray
    diverged: bool = False


class Loop:
    """`step(state, batches)` takes `group` batches, and gives `(state, loss, accuracies)`."""

    def __init__(self, step: Step, batch_size: int, group: int, placement: Placement) -> None:
        self._step, self.group, self._samples = step, group, batch_size * group
        # The state is not donated: it stays valid for an interrupt, and for finding a bad step.
        self._run = placement.jit(self._steps)

    def run(
        self, state: Any, chunks: Iterator[Chunk], place: Callable[..., Any]
    ) -> Iterator[Progress]:
        """Train through `chunks`, reporting after each. The host waits only between chunks."""
        chunk = next(chunks, None)
        while chunk is not None:
            count, samples = -(-chunk.samples // self._samples), chunk.samples
            batches = place(chunk.arrays)
            new, losses, accuracies, finite = self._run(state, batches, 0, count)
            failure = None
            try:
                chunk = next(chunks, None)
            except Exception as error:  # a bad batch further on must not lose these steps
                failure = error
            if not finite:
                yield self._until_divergence(state, batches, count, np.asarray(losses))
                return
            state = new
            yield Progress(
                state, np.asarray(losses)[:count], np.asarray(accuracies).ravel()[:samples]
            )
            if failure:
                raise failure

    def _until_divergence(
        self, state: Any, batches: Any, count: int, losses: np.ndarray
    ) -> Progress:
        """Replay a chunk step by step, and stop before the first step that is not finite."""
        for index in range(count):
            new, *_, finite = self._run(state, batches, index, index + 1)
            if not finite:
                break
            state = new
        return Progress(state, losses[:index], np.zeros(0), diverged=True)

    def _steps(self, state: Any, batches: Sequence[Array], start: Array, stop: Array) -> Any:
        grouped = [batch.reshape(-1, self.group, *batch.shape[1:]) for batch in batches]
        length = len(grouped[0])

        def body(index: Array, carry: Any) -> Any:
            state, losses, accuracies = carry
            state, loss, accuracy = self._step(state, [batch[index] for batch in grouped])
            return state, losses.at[index].set(loss), accuracies.at[index].set(accuracy.ravel())

        zeros = jnp.zeros(length, jnp.float32), jnp.zeros((length, self._samples), jnp.float32)
        new, losses, accuracies = lax.fori_loop(start, stop, body, (state, *zeros))
        # A constant may be infinite on purpose, as in an attention mask.
        pairs = zip(jax.tree.leaves(new), jax.tree.leaves(state), strict=True)
        sound = [(jnp.isfinite(after) | (after == before)).all() for after, before in pairs]
        return new, losses, accuracies, jnp.all(jnp.stack([jnp.isfinite(losses).all(), *sound]))
