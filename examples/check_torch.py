"""Check the backward pass of a PyTorch `autograd.Function`, in bfloat16."""

import jax
import torch

from msjax.check import check_gradient, torch_backward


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


x = torch.linspace(-4, 4, 1000).bfloat16()
print(check_gradient(jax.nn.silu, (x,), backward=torch_backward(SiLU)))
