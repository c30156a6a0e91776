"""lissom's own encoder, whose layers can each have their own widths and token counts."""

from lissom.nn.encoder import Encoder
from lissom.nn.int8 import Int8Linear
from lissom.nn.spec import EncoderSpec, LayerSpec, PatchSpec

__all__ = ["Encoder", "EncoderSpec", "Int8Linear", "LayerSpec", "PatchSpec"]
