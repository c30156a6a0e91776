import re

import numpy as np
import pytest
import torch
import toys
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lissom.compress import gating
from lissom.compress.token_reduction import Schedule, methods, reduce_tokens, skip_unused
from lissom.nn import GateSpec
from lissom.nn.gates.skipping import Exact, Masking, Packed
from lissom.nn.work import Use, multiply_adds
from lissom.runtime import backends, pieces
from lissom.runtime.program import Program
from lissom.runtime.workload import Workload

GATED = [family for family in toys.FAMILIES if not re.search("swin|tagger|modernbert|qwen3|dinov3", family)]


def fickle(family):
    """Gates of every kind, each closed for some inputs and open for others."""
    model = gating.with_open_gates(skip_unused(toys.encoder(family)))
    inputs, generator = toys.inputs_for(model, 8), torch.Generator().manual_seed(0)
    model = gating.with_first_thresholds(
        model, [inputs], gating.ComputeTarget(toys.encoder(family).spec, 0.6)
    )
    for policy in model.policies:
        if policy.tokens:
            policy.tokens.bias.data += 0.01  # or one token would sit exactly on the threshold
        for gate in filter(None, (policy.attention, policy.mlp)):
            gate.weight.data.normal_(0, 1, generator=generator)
            seen = []
            with gate.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits)):
                model(**inputs)
            gate.bias.data -= seen[0].quantile(0.3, dim=0) + 1e-3
    return model, inputs


def counted(model, inputs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        model(**inputs)
    return counter.get_total_flops() / 2


def alone(inputs, row):
    length = inputs["attention_mask"][row].sum() if "attention_mask" in inputs else None
    return {name: x[row, None, :length] for name, x in inputs.items()}


@pytest.mark.parametrize("family", GATED)
def test_open_gates_change_nothing(family):
    model = toys.encoder(family)
    inputs = toys.inputs_for(model, 4)
    gated = gating.with_open_gates(skip_unused(model))
    torch.testing.assert_close(gated(**inputs), model(**inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", GATED)
@torch.no_grad()
def test_skipping_equals_masking_whatever_the_batch_mates(family):
    model, inputs = fickle(family)
    expected, visits = model.visit(inputs, Masking())
    use = Use.chosen(model.spec, visits)
    assert all(len(part.unique(dim=0)) > 1 for part in (use.read, use.heads, use.mlp))
    singly = torch.cat([model.features(**alone(inputs, row)) for row in range(8)])
    for features in (singly, model.visit(inputs, Exact())[0], model.visit(inputs, Packed())[0]):
        torch.testing.assert_close(features, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["timm-vit", "siglip", "bert", "mpnet-embedder"])
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@torch.no_grad()
def test_the_graph_makes_the_same_decisions(family, backend):
    model, inputs = fickle(family)
    run = Program(model, inputs).start(backends.Runtime(backend, "fp32"), Workload.of(8, 2, "cpu"))
    singly = torch.cat([run(alone(inputs, row)) for row in range(8)])
    for outputs in (run(inputs), singly):
        torch.testing.assert_close(outputs, model(**inputs), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_pieces_of_fixed_shape_give_the_same_answers():
    model, inputs = fickle("timm-vit")
    model = model.changed(gates=tuple(GateSpec(tokens=gates.tokens) for gates in model.spec.gates))
    assert pieces.suits(model)
    run = Program(model, inputs).start(backends.Runtime("openvino", "fp32", True), Workload.of(6, 2, "cpu"))
    torch.testing.assert_close(run(inputs), model(**inputs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", GATED)
def test_the_reported_work_is_what_pytorch_counts(family):
    model, inputs = fickle(family)
    with torch.no_grad():
        reported = multiply_adds(model.spec, Use.chosen(model.spec, model.visit(inputs)[1]))
    singly = [counted(model, alone(inputs, row)) for row in range(8)]
    # Text is embedded in multiples of 16 tokens, which takes no product; a toy's gates are a large part of
    # it.
    np.testing.assert_allclose(reported, singly, rtol=0.02)
    # In a batch only the gates and the merging see padding, but they are a large part of so narrow a model.
    assert counted(model, inputs) < 1.15 * reported.sum()
    assert reported.sum() < 0.8 * counted(toys.encoder(family), inputs)


@pytest.mark.parametrize("family", toys.IMAGE_FAMILIES)
def test_so_is_the_work_of_a_model_without_gates(family):
    whole = toys.encoder(family)
    inputs = toys.inputs_for(whole, 1)
    for model in (
        whole,
        *(skip_unused(reduce_tokens(whole, Schedule(2, way))) for way in methods(whole.spec)),
    ):
        reported = multiply_adds(model.spec, Use.fixed(model.spec, torch.ones(1)))
        assert float(reported) == pytest.approx(counted(model, inputs), rel=0.02)


def test_the_budget_loss_reaches_every_gate():
    model, inputs = fickle("timm-vit")
    target = gating.ComputeTarget(toys.encoder().spec, 0.1)
    _, visits = model.visit(inputs, Masking(), torch.Generator().manual_seed(0))
    target.loss(target.work(model.spec, visits)).backward()
    biases = [
        bias
        for name, bias in model.policies.named_parameters()
        if name.endswith("bias") and "query" not in name
    ]
    assert len(biases) == 7 and all((bias.grad > 0).all() for bias in biases)
