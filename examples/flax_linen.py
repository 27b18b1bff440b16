"""Use the convolution, pooling and LSTM ops in a Linen module."""

import flax.linen as nn
import jax
import numpy as np
import optax

from msjax import ops


class RowReader(nn.Module):
    hidden: int = 16

    @nn.compact
    def __call__(self, images):
        features = nn.Conv(8, (3, 3), conv_general_dilated=ops.conv_general_dilated)(images)
        features = ops.max_pool2d(nn.relu(features), 2)
        rows = features.reshape(*features.shape[:2], -1).swapaxes(0, 1)
        init = nn.initializers.normal(0.1)
        weights = ops.LSTMWeights(
            self.param("w_ih", init, (4 * self.hidden, rows.shape[-1])),
            self.param("w_hh", init, (4 * self.hidden, self.hidden)),
        )
        _, (h, _) = ops.lstm(rows, weights)
        return nn.Dense(4)(h[0])


rng = np.random.default_rng(0)
images, labels = rng.normal(0, 0.2, (64, 8, 8, 1)), rng.integers(4, size=64)
images[np.arange(64), 2 * labels] += 1

model, optimizer = RowReader(), optax.adam(0.01)
params = model.init(jax.random.key(0), images)
state = optimizer.init(params)


@jax.jit
def step(params, state):
    gradients = jax.grad(
        lambda p: ops.sparse_softmax_cross_entropy(model.apply(p, images), labels).mean()
    )(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state


for _ in range(100):
    params, state = step(params, state)
print(f"accuracy: {np.mean(model.apply(params, images).argmax(1) == labels):.0%}")
