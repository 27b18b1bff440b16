"""Check the backward pass of a PyTorch `autograd.Function`, in bfloat16."""

import jax
import numpy as np
import torch

import msjax


class SiLU(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        gate = x.sigmoid()
        return dy * gate * (1 + x * (1 - gate))


def backward(dy, x):
    dy, x = (torch.tensor(np.float32(array)).bfloat16() for array in (dy, x))
    return torch.autograd.grad(SiLU.apply(x.requires_grad_()), x, dy)


x = torch.linspace(-4, 4, 1000).bfloat16()
print(msjax.check_gradient(jax.nn.silu, (x,), backward=backward))
