"""A model's attention layers and mixtures, as `inspect` observes them in an encoder or a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.data.pool import Preprocessing
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families.decoder import Decoder, Mixture
from lissom.models.model import Model
from lissom.nn import Encoder, EncoderSpec


@dataclass(frozen=True)
class Heads:
    """One layer's attention."""

    sublayer: Sublayer
    numbers: list[int]  # in the original model, if some were cut
    entrance: nn.Module  # its first input is the tokens that enter
    window: int | None = None


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    preprocessing: Preprocessing
    layers: dict[int, Heads]
    blocks: Callable[[Batch], Tensor]  # runs every block, and as little else as it can
    outputs: Callable[[Batch], Tensor]
    spec: EncoderSpec | None = None  # of an encoder
    class_token: bool = False
    mixtures: dict[int, Mixture] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> Subject:
        if model.decoder:
            return cls._of_decoder(model.decoder, model.preprocessing)
        assert model.anatomy
        return cls._of_encoder(model.anatomy, model.preprocessing)

    @classmethod
    def _of_encoder(cls, anatomy: Anatomy, preprocessing: Preprocessing) -> Subject:
        model, layers = anatomy.model, {}
        for index in range(len(anatomy.spec.layers)):
            if sublayer := anatomy.sublayers.get(name := f"blocks.{index}.attention"):
                own, is_encoder = anatomy.spec.layers[index], isinstance(model, Encoder)
                # Heads that share their keys are cut together, and shown one by one.
                groups = getattr(model, "kept", {}).get(name, range(sublayer.units))
                numbers = [group * own.group + head for group in groups for head in range(own.group)]
                entrance = model.get_submodule(name) if is_encoder else sublayer.norm
                sublayer = replace(sublayer, unit_width=own.head_width)
                layers[index] = Heads(sublayer, numbers, entrance, own.local or None)

        def outputs(batch: Batch) -> Tensor:
            return anatomy.module(**batch).float()

        return cls(model, preprocessing, layers, outputs, outputs, anatomy.spec, anatomy.class_token)

    @classmethod
    def _of_decoder(cls, decoder: Decoder, preprocessing: Preprocessing) -> Subject:
        layers = {
            index: Heads(layer.attention, [*range(layer.attention.units)], layer.attention.norm, layer.window)
            for index, layer in enumerate(decoder.layers)
        }
        return cls(
            decoder.model,
            preprocessing,
            layers,
            decoder.hidden,
            lambda batch: decoder.logits(decoder.hidden(batch)),
            mixtures=decoder.mixtures,
        )

    @property
    def is_causal(self) -> bool:
        return self.spec is None or self.spec.causal

    @property
    def is_text(self) -> bool:
        return self.spec is None or self.spec.is_text

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def placed(self, batch: Batch) -> Batch:
        device = next(self.model.parameters()).device
        # An offloaded model moves its inputs by itself.
        device = torch.device("cpu") if device.type == "meta" else device
        return {
            name: x.to(device, self.dtype if x.is_floating_point() else None) for name, x in batch.items()
        }

    def batch(self, prepared: list[np.ndarray]) -> Batch:
        return self.placed(self.preprocessing.collate(prepared))
