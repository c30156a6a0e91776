"""The cuts of a language model that its stock config can state, and its blocks rebuilt with them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lissom.models.anatomy import Sublayer
from lissom.models.families.decoder import Decoder, Layer

Unit = Literal["heads", "neurons", "experts"]
UNITS: tuple[Unit, ...] = ("heads", "neurons", "experts")

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class Outline:
    """The layers that stay, and how many of each unit every one has, of those that have any."""

    layers: tuple[int, ...]
    heads: int
    neurons: int
    experts: int

    @classmethod
    def of(cls, decoder: Decoder) -> Outline:
        layers = decoder.layers
        return cls(
            tuple(range(len(layers))), *(max(units_of(layer, unit) for layer in layers) for unit in UNITS)
        )

    def describe(self, original: Outline) -> str:
        pairs: dict[str, tuple[int, int]] = {
            unit: (getattr(self, unit), getattr(original, unit)) for unit in UNITS
        }
        counts = {"layers": (len(self.layers), len(original.layers)), **pairs}
        return (
            ", ".join(f"{now} of {before} {name}" for name, (now, before) in counts.items() if now < before)
            or "uncut"
        )


def units_of(layer: Layer, unit: Unit) -> int:
    if unit == "experts":
        return layer.mixture.count if layer.mixture else 0
    sublayer = layer.attention if unit == "heads" else layer.mlp
    return sublayer.units if sublayer else 0


def groups_of(layer: Layer, unit: Unit) -> int:
    """Equal runs of the units, which must stay equal."""
    if unit == "experts" and layer.mixture:
        return layer.mixture.groups
    if unit == "heads" and len(up := layer.attention.up) == 3 and up[1].out_features < up[0].out_features:
        return up[1].out_features // layer.attention.unit_width
    return 1


def tensors_of(layer: Layer, unit: Unit) -> dict[Tensor, int]:
    """Each tensor that has an equal slice for every unit, with the axis along which it does."""
    if unit == "experts":
        parts = (layer.mixture.router, layer.mixture.experts) if layer.mixture else ()
        return {tensor: 0 for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    if (sublayer := layer.attention if unit == "heads" else layer.mlp) is None:
        return {}
    found, stock = _sliced(sublayer), isinstance(sublayer.down, nn.Linear)
    if unit == "heads":
        found |= {tensor: 0 for name, tensor in layer.module.named_parameters() if name.endswith(".sinks")}
    return found | {sublayer.down.weight: int(stock)}


def _sliced(sublayer: Sublayer) -> dict[Tensor, int]:
    """Keys and values that several heads share stay whole."""
    found: dict[Tensor, int] = {}
    for up in sublayer.up:
        axis = int(not isinstance(up, nn.Linear))
        if up.weight.shape[axis] == sublayer.units * sublayer.unit_width:
            found |= {up.weight: axis} | ({} if up.bias is None else {up.bias: 0})
    return found


def stated(decoder: Decoder, outline: Outline) -> Any:
    """The config of a model of this outline."""
    config, layers, whole = copy.deepcopy(decoder.model.config), decoder.layers, Outline.of(decoder)
    dense = [place for place, index in enumerate(outline.layers) if layers[index].mlp]
    changes: dict[str, Any] = {"num_hidden_layers": len(outline.layers)}
    if len(outline.layers) < len(layers):
        kinds = getattr(config, "layer_types", None)
        changes |= {"layer_types": kinds and [kinds[index] for index in outline.layers]}
        changes |= {"mlp_only_layers": dense, "decoder_sparse_step": 1, "first_k_dense_replace": len(dense)}
        changes |= {
            "max_window_layers": sum(i < getattr(config, "max_window_layers", 0) for i in outline.layers)
        }
    if outline.heads < whole.heads:
        changes |= {"num_attention_heads": outline.heads}
        changes |= {"num_key_value_heads": outline.heads} if config.num_key_value_heads == whole.heads else {}
    if outline.neurons < whole.neurons:
        changes |= dict.fromkeys(("intermediate_size", "n_inner"), outline.neurons)
    if outline.experts < whole.experts:
        changes |= dict.fromkeys(_EXPERT_KEYS, outline.experts)
    config.update({name: value for name, value in changes.items() if hasattr(config, name)})
    return config


def counts_allowed(decoder: Decoder, unit: Unit) -> list[int]:
    """From all of the units down to the fewest."""
    config, layer = decoder.model.config, max(decoder.layers, key=lambda layer: units_of(layer, unit))
    most, groups = units_of(layer, unit), groups_of(layer, unit)
    if unit == "neurons":
        # Kernels work in tiles, and quantised formats in blocks.
        step = 256 if most >= 4096 else 32 if most >= 256 else 8
        return [most, *reversed(range(step * -(-most // 8 // step), most, step))] if most else [0]
    if unit == "experts":
        return [*range(most, min(layer.mixture.fewest, most) - 1, -groups)] if layer.mixture else [0]
    # The config must state a head's width, and the heads must have projections of their own.
    if (
        "head_dim" not in type(config).__dataclass_fields__
        or len(layer.attention.up) < 3
        or not config.head_dim
    ):
        return [most]
    # Llama's config, and many readers of the others, want the width to be a multiple of the heads.
    return [most, *(count for count in range(most - groups, 0, -groups) if config.hidden_size % count == 0)]


def can_lose_layers(decoder: Decoder) -> bool:
    return not getattr(decoder.model.config, "scale_attn_by_inverse_layer_idx", False)


def rebuilt(layer: Layer, place: int, config: Any, keep: Mapping[Unit, Sequence[int]]) -> nn.Module:
    """The block, as number `place` of a model of this config. It shares the tensors that are not cut."""
    cut = {}
    for unit, chosen in keep.items():
        for tensor, axis in tensors_of(layer, unit).items():
            by_unit = tensor.detach().unflatten(axis, (units_of(layer, unit), -1))
            cut[tensor] = by_unit.index_select(axis, torch.tensor(chosen, device=tensor.device)).flatten(
                axis, axis + 1
            )
    with torch.device("meta"):
        block = type(layer.module)(config, layer_idx=place)
    weights = layer.module.state_dict(keep_vars=True)
    block.load_state_dict(
        {name: cut.get(tensor, tensor.detach()) for name, tensor in weights.items()}, assign=True
    )
    return block.eval()


def adopt(decoder: Decoder, blocks: Iterable[nn.Module], config: Any) -> None:
    """Makes the decoder one of these blocks."""
    blocks, before = list(blocks), decoder.model.config
    del decoder.blocks[:]
    decoder.blocks.extend(blocks)
    for module in decoder.model.modules():
        if getattr(module, "config", None) is before:
            module.config = config
