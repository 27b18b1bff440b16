"""Find and fix a mistake in a hand-written NumPy kernel: the gradient of an embedding lookup."""

import numpy as np

import msjax


def lookup(table, tokens):
    return table[tokens]


def first_attempt(dy, table, tokens):
    dtable = np.zeros_like(table)
    dtable[tokens] += dy  # NumPy applies this once per row, however often a token repeats
    return dtable, None


def corrected(dy, table, tokens):
    dtable = np.zeros_like(table)
    np.add.at(dtable, tokens, dy)
    return dtable, None


rng = np.random.default_rng(0)
args = rng.standard_normal((50, 8), np.float32), rng.integers(50, size=20)

print(msjax.check_gradient(lookup, args, backward=first_attempt), end="\n\n")
print(msjax.check_gradient(lookup, args, backward=corrected))
