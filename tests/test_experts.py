import copy
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from scipy.spatial.distance import jensenshannon

import lissom
from lissom.inspection import differences

QUIET = {"quiet": True, "device": "cpu"}


def documents(count, low, high, seed):
    generator = torch.manual_seed(seed)
    return [torch.randint(low, high, (4 + 3 * (row % 7),), generator=generator) for row in range(count)]


@torch.no_grad()
def routed(model, texts):
    """By layer and text, the experts (T, k) that the router itself returns, one text at a time."""
    found, model = {}, copy.deepcopy(model)
    for name, module in model.named_modules():
        if "Router" in type(module).__name__:
            own = found[int(name.split(".")[2])] = []
            module.register_forward_hook(
                lambda _, __, output, own=own: own.extend(x.numpy() for x in output if x.dtype == torch.long)
            )
    for ids in texts:
        model(ids[None])
    return found


@pytest.mark.parametrize("family", toys.MIXTURES)
def test_routing_equals_a_direct_count(family):
    model, data = toys.decoder(family), {"low": documents(30, 1, 8, 0), "high": documents(20, 290, 297, 1)}
    result = lissom.inspect(model, data, no_attention=True, batch_size=7, sample=4, **QUIET)
    counts = {}
    for name, texts in data.items():
        for layer, own in routed(model, texts).items():
            here = "dataset == @name and layer == @layer"
            counts[name, layer] = np.bincount(np.concatenate(own).flatten(), minlength=8)
            experts = result.experts.query(here)
            assert experts["tokens"].tolist() == counts[name, layer].tolist()
            np.testing.assert_allclose(experts["share"], counts[name, layer] / counts[name, layer].sum())
            assert experts["contribution"].sum() == pytest.approx(1)
            repeats = [bool({*a} & {*b}) for text in own for a, b in pairwise(text)]
            assert result.routing.query(here)["shared"].item() == pytest.approx(np.mean(repeats))
            pair = result.expert_pairs.query(here).iloc[0]
            both = [{pair["expert"], pair["other"]} <= {*token} for token in np.concatenate(own)]
            assert pair["together"] == pytest.approx(np.mean(both))
    for row in result.differences.itertuples():
        assert row.divergence == pytest.approx(
            jensenshannon(counts["low", row.layer], counts["high", row.layer], 2) ** 2
        )
    assert result.differences["p"].min() < 0.01 and "routed differently" in result.findings[0]
    assert "heads" not in result.tables


def test_a_contribution_is_the_size_of_what_an_expert_adds():
    model, (text,) = toys.decoder("mixtral"), documents(7, 1, 300, 0)[6:]
    result = lissom.inspect(model, [text], no_attention=True, **QUIET)
    block = model.model.layers[1].mlp
    seen = []
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        model(text[None])
    sizes = []
    for expert in range(8):
        alone = copy.deepcopy(block)
        alone.experts.down_proj.data[torch.arange(8) != expert] = 0
        sizes.append(alone(seen[0]).norm(dim=-1).sum().item())
    np.testing.assert_allclose(
        result.experts.query("layer == 1")["contribution"], sizes / np.sum(sizes), atol=1e-5
    )


def bursty(random, count):
    """Each document has experts of its own, so a test over tokens would find every two sets different."""
    return np.array([random.multinomial(300, random.dirichlet(np.ones(6), 5)) for _ in range(count)])


def test_sets_that_do_not_differ_are_rarely_said_to(monkeypatch):
    monkeypatch.setattr(differences, "DRAWS", 399)
    random, alarms = np.random.default_rng(0), []
    for seed in range(120):
        a, b, c = (bursty(random, count) for count in (25, 10, 40))
        alarms.append(differences.corrected_p([(a, b), (a, c), (b, c)], seed).min() <= 0.05)
    assert np.mean(alarms) <= 0.1


def test_a_small_difference_in_a_quiet_layer_is_not_hidden_by_noisy_ones():
    random = np.random.default_rng(0)
    a, b, c = (bursty(random, count) for count in (40, 40, 4))
    for side, first in ((a, 0.19), (b, 1 / 6), (c, 1 / 6)):
        side[:, 0] = random.multinomial(3000, [first, *[(1 - first) / 5] * 5], len(side))
    p = differences.corrected_p([(a, b), (b, c)], 0)
    assert p[0, 0] < 0.01 and (p[1] > 0.05).all()
    low, high = differences.share_intervals(a, b, 0)[:, 0, 0]
    assert 0 < low < 0.19 - 1 / 6 < high < 0.04


def test_when_nothing_differs_the_report_says_so():
    result = lissom.inspect(
        toys.decoder("olmoe"), documents(30, 1, 300, 2), documents(30, 1, 300, 3), no_attention=True, **QUIET
    )
    assert "not routed measurably differently in any layer" in result.findings[0]


@pytest.mark.parametrize(
    "options, first",
    [({}, "w1"), ({"chat_template": True}, "<|end|>"), ({"prompt": "x: ", "max_length": 3}, "x")],
)
def test_framing_is_applied_and_recorded(options, first, tmp_path):
    result = lissom.inspect(toys.saved_decoder("mixtral", tmp_path), text="w1 w2 w3 w4", **options, **QUIET)
    tokens = result.route().tokens
    assert "".join(tokens).startswith(first) and len(tokens) == result.summary["datasets"][0]["tokens"]
    assert result.summary["chat_template"] == ("chat_template" in options)
    assert result.summary["datasets"][0]["truncated"] == ("max_length" in options)


def test_an_offloaded_model_routes_alike(tmp_path):
    folder, texts = toys.saved_decoder("granitemoe", tmp_path), toys.sentences(9)
    whole, offloaded = (lissom.inspect(folder, texts, max_memory=most, **QUIET) for most in (None, "600KB"))
    assert "offloaded" in offloaded.summary["notes"][0]
    pd.testing.assert_frame_equal(whole.experts, offloaded.experts)
    np.testing.assert_allclose(whole.heads["entropy"], offloaded.heads["entropy"], rtol=1e-5)


def test_token_ids_lose_their_padding_and_keep_their_separators(tmp_path):
    ids = torch.tensor([0, 0, 0, 7, 0, 9, 0, 0])
    result = lissom.inspect(toys.saved_decoder("mixtral", tmp_path), [ids], no_attention=True, **QUIET)
    assert result.route().tokens == toys.byte_tokenizer().convert_ids_to_tokens([0, 7, 0, 9])
