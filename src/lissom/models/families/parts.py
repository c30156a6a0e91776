"""Reading the parts that families have in common. What is not understood is refused by name."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.anatomy import Sublayer
from lissom.nn import DenseSpec, LayerSpec
from lissom.results import Task
from lissom.spec import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "Tanh": "tanh",
    "Identity": "identity",
}

Dense = tuple[Any, Activation]  # a linear layer of the head, and what follows it


def require(module: Any, where: str, *kinds: str) -> Any:
    if type(module).__name__ not in kinds:
        raise ModelError(
            f"{where} is a {type(module).__name__}, which is not supported; use {' or '.join(kinds)}"
        )
    return module


def activation_of(module: nn.Module) -> Activation:
    if (name := type(module).__name__) not in _ACTIVATIONS:
        raise ModelError(f"the activation {name} is not supported; GELU, ReLU, SiLU and Tanh are")
    return "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else _ACTIVATIONS[name]


def task_of(outputs: int, problem_type: str | None = None) -> Task:
    if problem_type == "multi_label_classification":
        return "multi-label"
    return "regression" if problem_type == "regression" or outputs == 1 else "classes"


def bias_of(layer: Any) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def weights_of(name: str, layer: Any) -> dict[str, Tensor]:
    """Of a linear layer, or a convolution that acts as one."""
    return {f"{name}.weight": layer.weight.flatten(1), f"{name}.bias": bias_of(layer)}


def norm_weights(name: str, norm: Any, kind: str = "layer") -> dict[str, Tensor]:
    if kind == "rms":
        return {f"{name}.weight": norm.weight}
    if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
        raise ModelError(
            f"{name} is a {type(norm).__name__}, which is not supported; use LayerNorm with weights"
        )
    return {f"{name}.weight": norm.weight, f"{name}.bias": bias_of(norm)}


def named(blocks: Iterable[tuple[Sublayer, Sublayer]]) -> dict[str, Sublayer]:
    return {
        f"blocks.{index}.{kind}": sublayer
        for index, block in enumerate(blocks)
        for kind, sublayer in zip(("attention", "mlp"), block, strict=True)
    }


def layer_specs(blocks: Iterable[tuple[Sublayer, Sublayer]]) -> tuple[LayerSpec, ...]:
    return tuple(
        LayerSpec(mlp.down.out_features, attention.unit_width, attention.units, mlp.units)
        for attention, mlp in blocks
    )


def dense_specs(dense: Sequence[Dense]) -> tuple[DenseSpec, ...]:
    linears = [require(linear, "the head", "Linear") for linear, _ in dense]
    return tuple(
        DenseSpec(linear.out_features, after) for linear, (_, after) in zip(linears, dense, strict=True)
    )


def dense_weights(dense: Sequence[Dense]) -> dict[str, Tensor]:
    return {
        name: x
        for index, (linear, _) in enumerate(dense)
        for name, x in weights_of(f"head.{index}", linear).items()
    }
