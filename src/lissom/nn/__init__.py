"""lissom's own encoder, whose layers can each have their own widths and token counts."""

from lissom.nn.encoder import Encoder
from lissom.nn.int8 import Int8Linear
from lissom.nn.patch_merging import PatchMerging
from lissom.spec import DenseSpec, EncoderSpec, GateSpec, HeadSpec, LayerSpec, PatchSpec, WordSpec

__all__ = [
    "DenseSpec",
    "Encoder",
    "EncoderSpec",
    "GateSpec",
    "HeadSpec",
    "Int8Linear",
    "LayerSpec",
    "PatchMerging",
    "PatchSpec",
    "WordSpec",
]
