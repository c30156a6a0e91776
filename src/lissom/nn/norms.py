"""The norm that a spec states."""

import torch
from torch import Tensor, nn

from lissom.spec import EncoderSpec


class RmsNorm(nn.Module):
    """Written out, since the tracing exporter does not know PyTorch's own."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()
        return self.weight * (exact * (exact.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


def norm_of(spec: EncoderSpec, width: int, wanted: bool = True) -> nn.Module:
    return (RmsNorm if spec.norm == "rms" else nn.LayerNorm)(width, spec.eps) if wanted else nn.Identity()
