"""From pixels or token ids to the tokens that enter the first block."""

import torch
from torch import Tensor, nn

from lissom.nn.block import Layout
from lissom.nn.norms import norm_of
from lissom.nn.packing import packing_of
from lissom.spec import EncoderSpec, PatchSpec, WordSpec


class PatchStem(nn.Module):
    """Patch embedding as a matrix product, which quantises and runs like every other linear layer."""

    def __init__(self, spec: EncoderSpec, stem: PatchSpec) -> None:
        super().__init__()
        width, self.spec = spec.layers[0].width, stem
        self.tracks_patches = spec.head.task == "tokens" and not stem.window
        self.projection = nn.Linear(stem.patch_values, width)
        values = spec.layers[0].head_width // 2 if stem.rotary else width
        self.positions = None if stem.window else nn.Parameter(torch.empty(stem.patches, values))
        self.prefix = nn.Parameter(torch.empty(stem.prefix, width)) if stem.prefix else None
        self.norm = norm_of(spec, width, stem.norm)

    def _patches(self, pixels: Tensor) -> Tensor:
        """(B, C, height, width) -> (B, patches, C * high * wide)."""
        spec, (rows, columns), (high, wide) = self.spec, self.spec.grid, self.spec.patch
        (top, left), (height, width) = spec.margin or (0, 0), spec.image if spec.margin else spec.covered
        if spec.margin is None:
            pixels = nn.functional.interpolate(pixels, spec.covered, mode="bilinear")
        # Runtimes gather a patch's rows of pixels several times as fast as they permute six axes.
        strips = pixels.reshape(-1, spec.channels * height, width)[:, :, left : left + columns * wide]
        places = torch.arange(spec.channels * height * columns, device=pixels.device)
        inside = places.view(spec.channels, height, columns)[:, top : top + rows * high]
        order = inside.reshape(spec.channels, rows, high, columns).permute(1, 3, 0, 2).flatten()
        ordered = strips.reshape(-1, spec.channels * height * columns, wide).index_select(1, order)
        return ordered.reshape(-1, spec.patches, spec.patch_values)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Layout]:
        """(B, C, height, width) -> (B, prefix + patches, D)."""
        spec = self.spec
        x = self.projection(self._patches(pixel_values))
        rotations: tuple[tuple[Tensor, Tensor], ...] = ()
        if spec.rotary and self.positions is not None:
            angles = torch.cat(
                [self.positions.new_zeros(spec.prefix, self.positions.shape[1]), self.positions]
            )
            rotations = ((angles.cos().expand(x.shape[0], -1, -1), angles.sin().expand(x.shape[0], -1, -1)),)
        elif self.positions is not None:
            x = x + self.positions
        if self.prefix is not None:
            x = torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], 1)
        homes = (
            (torch.arange(spec.patches, device=x.device) + spec.prefix).expand(x.shape[0], -1)
            if self.tracks_patches
            else None
        )
        return self.norm(x), Layout(homes=homes, rotations=rotations)


class WordStem(nn.Module):
    # (positions, tables, 2, d / 2) cosines and sines. Half precision could not compute them from a position.
    rotations: Tensor | None
    word_steps: Tensor | None

    def __init__(self, spec: EncoderSpec, stem: WordSpec) -> None:
        super().__init__()
        width = spec.layers[0].width
        # Never trained: most words are not in the user's data, and must go on meaning what they did.
        self.words = nn.Parameter(torch.empty(stem.vocabulary, width), requires_grad=False)
        self.register_buffer("word_steps", torch.empty(stem.vocabulary, 1) if stem.int8 else None)
        self.positions = None if stem.rotary else nn.Parameter(torch.empty(stem.positions, width), False)
        shape = stem.positions, stem.rotary, 2, spec.layers[0].head_width // 2
        self.register_buffer("rotations", torch.empty(shape) if stem.rotary else None)
        self.second_type = nn.Parameter(torch.empty(width), requires_grad=False) if stem.types else None
        self.norm, self.separator = norm_of(spec, width, stem.norm), stem.separator

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Layout]:
        """(B, L) each -> (1, T, D)."""
        text, query = packing_of(attention_mask > 0), None
        x = self.words[ids := text.pack(input_ids)]
        x = x if self.word_steps is None else x.to(self.word_steps.dtype) * self.word_steps[ids]
        x = x if self.positions is None else x + self.positions[text.pack(text.positions)]
        tables = () if self.rotations is None else self.rotations[text.positions].unbind(2)
        rotations = tuple((table[:, :, 0], table[:, :, 1]) for table in tables)
        if token_type_ids is not None:
            assert self.second_type is not None
            x = x + text.pack(token_type_ids)[..., None].to(x.dtype) * self.second_type
        if self.separator is not None:
            query = (text.mask & (input_ids == self.separator)).long().cumsum(1) == 0
        return self.norm(x), Layout(text=text, query=query, rotations=rotations)
