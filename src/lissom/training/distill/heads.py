"""Gives a student a new last layer, so that its outputs are of the teacher's kind."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from lissom.models.adapted import Adapted
from lissom.nn import DenseSpec, Encoder, HeadSpec
from lissom.results import Task


class Headless(NamedTuple):
    body: nn.Module  # gives the features
    with_head: Callable[[nn.Linear, Task], nn.Module]


def headless(module: nn.Module, by_token: bool = False) -> Headless:
    """Takes off a classifier's last layer; an embedder keeps all. An upstream model is changed in place."""
    if isinstance(module, Encoder):
        return _headless_encoder(module, by_token)
    model: Any = module.model
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(0)
    return extended(getattr(model, "base_model", model))


def extended(model: nn.Module) -> Headless:
    """The whole upstream model, with a layer after it."""
    return Headless(Adapted(model), lambda linear, task: Adapted(model, head=linear))


def _headless_encoder(encoder: Encoder, by_token: bool) -> Headless:
    head = replace(encoder.spec.head, truncate_dim=None)
    if by_token != (head.task == "entities"):
        head = HeadSpec("embedding", ("tokens",) if by_token else ("mean",), head.norm)
        layers = tuple(replace(layer, tokens=None) for layer in encoder.spec.layers)
        encoder = encoder.changed(head=head, layers=layers)
    dense = head.dense[:-1] if encoder.spec.named_outputs else head.dense

    def with_head(linear: nn.Linear, task: Task) -> nn.Module:
        weights = {f"head.{len(dense)}.{name}": x for name, x in linear.state_dict().items()}
        layers, normalise = (*dense, DenseSpec(linear.out_features)), head.normalise and task == "embedding"
        return encoder.changed(weights, head=replace(head, task=task, dense=layers, normalise=normalise))

    return Headless(
        encoder.changed(head=replace(head, task="embedding", dense=dense, normalise=False)), with_head
    )
