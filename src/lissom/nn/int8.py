"""A linear layer in static int8: simulated in PyTorch, and real once exported."""

from typing import Any, Self

import torch
from torch import Tensor, nn

# Weights use seven bits: with eight, CPUs without VNNI saturate their 16-bit partial sums.
WEIGHT_LIMIT = 63
INPUT_LIMIT = 255


class _RoundInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, zero: Tensor) -> Tensor:
        return (x.round() + zero).clamp(0, INPUT_LIMIT) - zero

    @staticmethod
    def symbolic(graph: Any, x: Any, zero: Any) -> Any:
        one = graph.op("Constant", value_t=torch.tensor(1.0))
        rounded = graph.op("QuantizeLinear", x, one, zero)
        return graph.op("DequantizeLinear", rounded, one, zero).setType(x.type())


class _ScaleWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, step: Tensor) -> Tensor:
        return weight * step

    @staticmethod
    def symbolic(graph: Any, weight: Any, step: Any) -> Any:
        zeros = graph.op("Constant", value_t=torch.zeros(step.type().sizes(), dtype=torch.int8))
        return graph.op("DequantizeLinear", weight, step, zeros, axis_i=1)


class Int8Linear(nn.Module):
    """`round(x * input_scale) @ (weight * weight_step) + bias`, with fixed scales.

    The scales never look at the batch, so an answer does not depend on its batch-mates.
    """

    weight: Tensor  # (in, out) int8
    weight_step: Tensor  # (out,)
    input_scale: Tensor  # (in,)
    input_zero: Tensor  # () uint8
    bias: Tensor  # (out,)

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(inputs, outputs, dtype=torch.int8))
        self.register_buffer("weight_step", torch.empty(outputs))
        self.register_buffer("input_scale", torch.empty(inputs))
        self.register_buffer("input_zero", torch.empty((), dtype=torch.uint8))
        self.register_buffer("bias", torch.empty(outputs))

    @classmethod
    @torch.no_grad()
    def from_float(cls, linear: nn.Linear, low: Tensor, high: Tensor, mean: Tensor, smoothing: float) -> Self:
        """Quantises `linear`, given the range and mean (in,) of its input channels.

        `smoothing`, from 0 to 1, is how far wide channels are narrowed at the weights' expense.
        """
        reach = torch.maximum(high, -low)
        # A channel that was quiet in the sample may fire later, and clipping costs more than rounding.
        spread = reach.clamp_min(reach.max() / 8 + 1e-8) ** smoothing
        bottom, top = (low / spread).min().clamp_max(0), (high / spread).max().clamp_min(1e-8)
        step = (top - bottom) / (INPUT_LIMIT - 1)
        scaled = linear.weight.T * (spread * step)[:, None]

        layer = cls(linear.in_features, linear.out_features)
        layer.input_scale = 1 / (spread * step)
        layer.input_zero = (-bottom / step).ceil().to(torch.uint8)
        layer.weight_step = scaled.abs().amax(0).clamp_min(1e-20) / WEIGHT_LIMIT
        layer.weight = (scaled / layer.weight_step).round().to(torch.int8).contiguous()
        shift = (linear.weight - layer.float_weight()) @ mean
        layer.bias = 0 * shift if linear.bias is None else linear.bias + shift
        return layer

    def float_weight(self) -> Tensor:
        """The (out, in) weight of the float layer that differs only by not rounding its input."""
        return (self.input_scale[:, None] * self.weight * self.weight_step).T.contiguous()

    def rounded(self, x: Tensor) -> Tensor:
        """The whole numbers (..., in) that stand for `x`."""
        return _RoundInput.apply(x * self.input_scale, self.input_zero)

    def forward(self, x: Tensor) -> Tensor:
        """(..., in) -> (..., out)."""
        return self.rounded(x) @ _ScaleWeight.apply(self.weight, self.weight_step) + self.bias
