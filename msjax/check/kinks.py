"""Decides whether a gradient is a valid one where the function has a kink or a tie.

Any mixture of the gradients at points arbitrarily near is valid, so those are sampled.
"""

import numpy as np

from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays
from msjax.check.tolerance import magnitude, typical

_MAX_ROUNDS = 64
_PATIENCE = 12
_ZOOM = 64
_OUTLIERS = 0.01
_CROWD = 1000  # if so many suspects are valid, nearly every round clears some of them


def _steps(sizes: np.ndarray, radius: float, reach: float) -> np.ndarray:
    usual = typical(sizes) or 1
    steps = np.maximum(radius * sizes, np.minimum(radius * usual, reach * sizes))
    return np.where(sizes > 0, steps, radius * min(usual, 1) * 2**-8)


class Neighbourhood:
    """The range of each gradient element over points within a relative `radius`.

    A gradient jumps if it moves by more than `drifts` to either side. An element far below the
    typical size may move by up to `reach` of itself, since a sum rounds it like its larger terms.
    """

    def __init__(
        self,
        oracle: Oracle,
        arrays: Arrays,
        cotangents: Arrays,
        bounds: Arrays,
        radius: float,
        *,
        drifts: Arrays | None = None,
        reach: float = 0,
    ) -> None:
        self._oracle, self._arrays, self._cotangents = oracle, arrays, cotangents
        self._bounds, self._drifts = bounds, drifts or bounds
        self._steps = [_steps(magnitude(array), radius, reach) for array in arrays]
        self._low = [np.full(array.shape, np.inf) for array in arrays]
        self._high = [np.full(array.shape, -np.inf) for array in arrays]
        self._several = [np.zeros(array.shape, bool) for array in arrays]

    def visit(self, directions: Arrays) -> tuple[Arrays, Arrays]:
        """Add the points on both sides along `directions`, and return their gradients."""
        sides = self._gradient_at(directions, 1), self._gradient_at(directions, -1)
        for side in sides:
            for i, gradient in enumerate(side):
                low, high, bound = self._low[i], self._high[i], self._bounds[i]
                unseen = (abs(gradient - low) > bound) & (abs(gradient - high) > bound)
                self._several[i] |= unseen & (high - low > bound)
                self._low[i], self._high[i] = np.fmin(low, gradient), np.fmax(high, gradient)
        return sides

    def _gradient_at(self, directions: Arrays, distance: float) -> Arrays:
        moves = zip(self._arrays, self._steps, directions, strict=True)
        point = [array + distance * step * direction for array, step, direction in moves]
        return self._oracle.gradient(point, self._cotangents)

    def steep(self) -> Arrays:
        """Where the range comes from a slope, as beside a pole: unlike a jump, it shrinks."""
        directions = [np.linspace(1, 0.5, a.size).reshape(a.shape) for a in self._arrays]
        points = (self._gradient_at(directions, d) for d in (1, -1, 1 / _ZOOM, -1 / _ZOOM))
        return [
            (abs(_ZOOM * (c - d) - (a - b)) < abs(a - b) / 4) & (16 * abs(a - b) > high - low)
            for a, b, c, d, low, high in zip(*points, self._low, self._high, strict=True)
        ]

    def seen(self) -> Arrays:
        """Where some point had a finite gradient."""
        return [np.isfinite(high - low) for low, high in zip(self._low, self._high, strict=True)]

    def middle(self) -> Arrays:
        return [(low + high) / 2 for low, high in zip(self._low, self._high, strict=True)]

    def jumps(self) -> Arrays:
        """Where the gradient was seen to jump."""
        return [
            h - low > 2 * b for low, h, b in zip(self._low, self._high, self._drifts, strict=True)
        ]

    def outside(self, gradients: Arrays) -> Arrays:
        """Where `gradients` are not in the range seen so far."""
        masks = []
        for i, gradient in enumerate(gradients):
            low, high, several = self._low[i], self._high[i], self._several[i]
            distance = np.maximum(low - gradient, gradient - high) - self._bounds[i]
            # A sum over many kinks has extremes that no sample of points reaches, a few by far.
            near, far = (~(distance <= np.where(several, k * (high - low), 0)) for k in (0.5, 2))
            masks.append(far if (near & several).sum() <= _OUTLIERS * several.sum() else near)
        return masks

    def explore(self, gradients: Arrays, suspects: Arrays, rng: np.random.Generator) -> Arrays:
        """Visit points until the suspects are all in range or no more are; return those left."""

        def remaining() -> Arrays:
            return list(map(np.logical_and, suspects, self.outside(gradients), strict=True))

        self.visit([np.ones(a.shape) for a in self._arrays])
        self.visit([np.linspace(0.5, 1, a.size).reshape(a.shape) for a in self._arrays])
        left, idle = remaining(), 0
        for _ in range(_MAX_ROUNDS):
            count = sum(mask.sum() for mask in left)
            smooth = not any(jumps.any() for jumps in self.jumps())
            if count == 0 or idle >= (1 if smooth else 2 if count > _CROWD else _PATIENCE):
                break
            # Pushing the suspects harder than the rest makes each of them win its tie in turn.
            self.visit([rng.uniform(-1, 1, m.shape) + 2 * m * (idle % 2 == 0) for m in left])
            left = remaining()
            cleared = count - sum(mask.sum() for mask in left)
            idle = idle + 1 if cleared <= count // _CROWD else 0
        return left

    def shares_add_up(self, gradients: Arrays) -> bool:
        """Whether tied elements share their gradient, and do not each take all of it.

        Moving equal values alike keeps ties intact. The function is smooth along such a
        direction, so all valid gradients have the same component along it.
        """
        directions = [1.5 + np.sin(1e3 * magnitude(array)) for array in self._arrays]
        ahead, behind = self.visit(directions)
        excess = rounding = broken = 0.0
        for i, jumps in enumerate(self.jumps()):
            counted = jumps & np.isfinite(gradients[i] - ahead[i] + behind[i])
            move = (self._steps[i] * directions[i])[counted]
            excess += ((gradients[i] - ahead[i])[counted] * move).sum()
            rounding += ((self._bounds[i][counted] * move) ** 2).sum()
            # In float64, mere curvature exceeds the bound too, but is far less than a jump.
            change = abs(ahead[i] - behind[i])
            jump = np.minimum(self._high[i] - self._low[i], 2**10 * change)
            broken += (2 * jump[counted] * move)[(change > self._bounds[i])[counted]].sum()
        return bool(abs(excess) <= np.sqrt(rounding) + broken)
