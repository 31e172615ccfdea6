"""Reverse-mode differentiation of tensor expressions. A gradient is a tensor graph like any other."""

from tedsl.autodiff.checkpoints import checkpoint
from tedsl.autodiff.controls import custom_gradient, stop_gradient
from tedsl.autodiff.transforms import grad, gradient, value_and_grad

__all__ = ["checkpoint", "custom_gradient", "grad", "gradient", "stop_gradient", "value_and_grad"]
