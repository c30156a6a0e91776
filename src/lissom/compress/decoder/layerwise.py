"""Layerwise pruning: each block in turn is ranked, pruned, and refitted to the original's residual stream."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress import pruning
from lissom.compress.decoder.refit import RIDGES, Projection, refit
from lissom.data.batch import Batch
from lissom.data.documents import real, token_count
from lissom.models.anatomy import Sublayer, matrix_of
from lissom.models.families.decoder import Call, Decoder, Layer, Mixture, layer_of
from lissom.models.importance import Usage
from lissom.models.outline import UNITS, Outline, Unit, adopt, groups_of, rebuilt, stated, units_of
from lissom.models.routing import Dispatch, by_expert, contributions
from lissom.runtime.workload import return_free_memory


@dataclass
class Branch:
    """One cut of the model, as far as it has been made."""

    outline: Outline
    config: Any
    states: list[Tensor]  # for each batch, (B, L, D)
    kept: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Run:
    """One block on every batch. All but `states` are of the T real tokens."""

    states: list[Tensor]
    output: Tensor
    taps: dict[nn.Module, list[Tensor]]  # the inputs of the modules that were watched


@dataclass(frozen=True)
class LayerwisePruner:
    """Prunes a decoder block by block. `usage` has the Fisher scores of "3.heads" and the like."""

    decoder: Decoder
    usage: Mapping[str, Usage]
    learning: Sequence[Batch]
    testing: Sequence[Batch]
    announce: Callable[[str], None] = lambda activity: None
    ridges: tuple[float, ...] = RIDGES

    @property
    def _batches(self) -> list[Batch]:
        return [*self.learning, *self.testing]

    def trial(self, outlines: Sequence[Outline]) -> list[list[Tensor]]:
        """For each outline, the last hidden state of each `testing` batch. The decoder is not changed."""
        # A small sample wants a strong ridge, and trying the others would take most of the time.
        quick = replace(self, ridges=self.ridges[2:3])
        branches, norm = quick._prune(outlines, lambda index, block: None), self.decoder.final_norm
        with torch.no_grad():
            return [[norm(state) for state in branch.states[len(self.learning) :]] for branch in branches]

    def cut(self, outline: Outline) -> dict[str, list[int]]:
        """Cuts the decoder, freeing each old block in turn. Returns the original indices of what was kept."""
        blocks = self.decoder.blocks

        def put(index: int, block: nn.Module | None) -> None:
            blocks[index] = block or nn.Identity()

        (branch,) = self._prune([outline], put)
        adopt(self.decoder, (blocks[index] for index in outline.layers), branch.config)
        return {"layers": list(outline.layers), **branch.kept}

    @torch.no_grad()
    def _prune(
        self, outlines: Sequence[Outline], made: Callable[[int, nn.Module | None], None]
    ) -> list[Branch]:
        decoder, depth = self.decoder, len(self.decoder.blocks)
        recorded = [decoder.calls(batch) for batch in self._batches]
        states, whole = [tokens for tokens, _ in recorded], Outline.of(decoder)
        branches = [Branch(outline, stated(decoder, outline), states) for outline in outlines]
        cut = [unit for unit in UNITS if any(getattr(one, unit) < getattr(whole, unit) for one in outlines)]
        for index in range(depth):
            self.announce(f"Cutting and refitting (layer {index + 1} of {depth})")
            layer = layer_of(decoder.blocks[index], index, decoder.model.config)
            calls = [own[index] for _, own in recorded]
            original = self._run(layer.module, states, calls, [layer.second_norm, _last(layer)])
            orders = {
                unit: self._ranked(layer, index, unit, original) for unit in cut if units_of(layer, unit)
            }
            for branch in branches:
                block = None
                if index in branch.outline.layers:
                    keep = {
                        unit: _best(order, getattr(branch.outline, unit), groups_of(layer, unit))
                        for unit, order in orders.items()
                        if getattr(branch.outline, unit) < len(order)
                    }
                    branch.kept |= {f"{index}.{unit}": chosen for unit, chosen in keep.items()}
                    block = rebuilt(layer, place := branch.outline.layers.index(index), branch.config, keep)
                    if keep or branch.states is not states:
                        middle = original.taps[layer.second_norm][0] if "heads" in keep else None
                        branch.states = self._refitted(
                            layer_of(block, place, branch.config),
                            branch.states,
                            calls,
                            middle,
                            original.output,
                        )
                    else:
                        branch.states = original.states
                made(index, block)
            states = original.states
            return_free_memory()
        return branches

    def _run(
        self, block: nn.Module, states: Sequence[Tensor], calls: Sequence[Call], watched: Sequence[nn.Module]
    ) -> _Run:
        seen: dict[nn.Module, list[list[Tensor]]] = {module: [] for module in watched}

        def tap(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            batch = self._batches[len(seen[module])]
            seen[module].append([real(batch, x.reshape(*batch["input_ids"].shape, -1)) for x in inputs])

        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(tap))
            outputs = [call(block, state) for call, state in zip(calls, states, strict=True)]
        taps = {module: [*map(torch.cat, zip(*own, strict=True))] for module, own in seen.items()}
        return _Run(outputs, torch.cat([*map(real, self._batches, outputs, strict=True)]), taps)

    def _ranked(self, layer: Layer, index: int, unit: Unit, original: _Run) -> np.ndarray:
        """The units from the most needed to the least."""
        if unit == "heads":
            return pruning.rank(self.usage[f"{index}.heads"]).order
        if mixture := layer.mixture:
            pieces = map(Dispatch, *(x.split(1024) for x in original.taps[mixture.experts]), strict=True)
            sizes = [by_expert(contributions(mixture, one), one.experts, mixture.count) for one in pieces]
            return torch.stack(sizes).sum(0).argsort(descending=True, stable=True).numpy(force=True)
        rows = nn.functional.pad(original.taps[_last(layer)][0].float(), (0, 1), value=1.0)
        return pruning.rank(replace(self.usage[f"{index}.neurons"], gram=(rows.T @ rows).cpu())).order

    def _refitted(
        self, layer: Layer, states: list[Tensor], calls: Sequence[Call], middle: Tensor | None, wanted: Tensor
    ) -> list[Tensor]:
        """Refits the layer to the original's stream: at its end, and in its `middle` if it lost heads."""
        fitted, scale = token_count(self.learning), self.decoder.residual_scale
        if middle is not None:
            run = self._run(layer.module, states, calls, [layer.second_norm, down := layer.attention.down])
            refit(
                _dense(layer.attention, scale * run.taps[down][0]),
                run.taps[layer.second_norm][0],
                middle,
                fitted,
                self.ridges,
            )
        run = self._run(layer.module, states, calls, [last := _last(layer)])
        if layer.mixture:
            projections = _routed(layer.mixture, Dispatch(*run.taps[last]), scale)
        else:
            assert layer.mlp
            projections = _dense(layer.mlp, scale * run.taps[last][0])
        parts = refit(projections, run.output, wanted, fitted, self.ridges).split(
            [token_count([one]) for one in self._batches]
        )
        for batch, state, part in zip(self._batches, run.states, parts, strict=True):
            state[batch["attention_mask"] > 0] = part
        return run.states


def _last(layer: Layer) -> nn.Module:
    return layer.mlp.down if layer.mlp else layer.mixture.experts  # type: ignore[union-attr]


def _best(order: np.ndarray, count: int, groups: int) -> list[int]:
    """As many from each group."""
    own = order // (len(order) // groups)
    return sorted(int(unit) for group in range(groups) for unit in order[own == group][: count // groups])


def _dense(sublayer: Sublayer, inputs: Tensor) -> Iterator[Projection]:
    # It may still be the original's own tensor.
    sublayer.down.weight = nn.Parameter(sublayer.down.weight.clone())
    yield Projection(matrix_of(sublayer.down), torch.arange(len(inputs), device=inputs.device), inputs)


def _routed(mixture: Mixture, dispatch: Dispatch, scale: float) -> Iterator[Projection]:
    mixture.experts.down_proj = nn.Parameter(mixture.experts.down_proj.clone())
    for expert in range(mixture.count):
        rows, slots = (dispatch.experts == expert).nonzero(as_tuple=True)
        inputs = mixture.activations(expert, dispatch.hidden[rows]).float()
        yield Projection(
            mixture.down(expert), rows, inputs * (scale * dispatch.weights[rows, slots, None].float())
        )
