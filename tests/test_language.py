import copy
import json
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import toys
import transformers
from safetensors.torch import load_file

import lissom
from lissom.compress.decoder.corpus import CachedTexts
from lissom.compress.decoder.layerwise import LayerwisePruner
from lissom.data.batch import unpadded
from lissom.models import outline as outlines
from lissom.models.families.decoder import Decoder
from lissom.models.sharing import sharing_tensors
from lissom.results import Throughput
from lissom.search.decoder import evaluator, space, throughput

QUIET = {"quiet": True, "device": "cpu"}


def batches(count, seed):
    return [unpadded(ids) for ids in np.random.default_rng(seed).integers(1, 40, (count, 8, 24))]


def pruner_of(decoder):
    return LayerwisePruner(
        decoder, space.fisher_scores(decoder, batches(1, 0), 0), batches(6, 0), batches(2, 1)
    )


@pytest.mark.parametrize("family", toys.DECODERS)
def test_every_cut_is_a_stock_checkpoint_that_generates_alike_with_and_without_the_cache(family, tmp_path):
    model = toys.decoder(family)
    before, decoder = copy.deepcopy(model.state_dict()), Decoder(sharing_tensors(model))
    counts = {unit: outlines.counts_allowed(decoder, unit) for unit in outlines.UNITS}
    outline = outlines.Outline((0, 2, 3), **{unit: own[len(own) // 2] for unit, own in counts.items()})
    priced = space.SearchSpace.priced(decoder, [1])
    pruner_of(decoder).cut(outline)
    decoder.model.save_pretrained(tmp_path)
    saved, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and outlines.Outline.of(Decoder(saved)).heads == outline.heads
    assert saved.num_parameters() / model.num_parameters() == pytest.approx(
        priced.sizes[priced.outlines.index(outline)]
    )
    ids = batches(1, 2)[0]["input_ids"][:2, :10]
    torch.testing.assert_close(
        saved(ids).logits, decoder.logits(decoder.hidden({"input_ids": ids})), atol=1e-4, rtol=1e-4
    )
    cached, plain = (
        saved.generate(ids, min_new_tokens=12, max_new_tokens=12, do_sample=False, use_cache=use)
        for use in (True, False)
    )
    assert torch.equal(cached, plain)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gpt_oss"])
def test_a_cut_block_equals_the_masked_one(family):
    decoder = Decoder(toys.decoder(family))
    layer, whole, keep = decoder.layers[1], outlines.Outline.of(decoder), {}
    tokens, calls = decoder.calls(batches(1, 0)[0])
    keep |= {"neurons": [*range(0, whole.neurons, 2)]} if layer.mlp else {}
    keep |= {"heads": [1, 2]} if family != "gpt2" else {}
    config = outlines.stated(decoder, replace(whole, **{unit: len(own) for unit, own in keep.items()}))
    output = calls[1](outlines.rebuilt(layer, 1, config, keep), tokens)
    for unit, chosen in keep.items():
        sublayer = layer.attention if unit == "heads" else layer.mlp
        mask = torch.isin(torch.arange(sublayer.units), torch.tensor(chosen)).repeat_interleave(
            sublayer.unit_width
        )
        sublayer.down.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask)
    torch.testing.assert_close(output, calls[1](layer.module, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "family, cut",
    [
        ("gpt2", {"neurons": 64}),
        ("granitemoe", {"experts": 4}),
        ("gpt_oss", {"experts": 4}),
        ("qwen3", {"heads": 2}),
    ],
)
def test_the_refit_wins_back_part_of_a_cut(family, cut):
    decoder = Decoder(toys.decoder(family))
    pruner, outline = pruner_of(decoder), replace(outlines.Outline.of(decoder), **cut)
    targets, divergences = CachedTexts.by(decoder, batches(2, 3)), []
    for ridges in ((0.003, 0.3), ()):
        replace(pruner, ridges=ridges, decoder=(own := Decoder(sharing_tensors(decoder.model)))).cut(outline)
        divergences.append(targets.perplexity(own).divergence)
    assert divergences[0] < 0.9 * divergences[1]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return toys.saved_decoder("qwen3_moe", tmp_path_factory.mktemp("mixture"))


def perplexity(model, tokenizer, texts):
    each = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    losses = [model(ids, labels=ids).loss.item() for ids in each]
    return np.exp(np.average(losses, weights=[ids.shape[1] - 1 for ids in each]))


def test_a_size_gives_a_checkpoint_that_loads_without_lissom_and_replays(mixture, tmp_path):
    texts, check = toys.sentences(200), toys.sentences(12, seed=5)
    result = lissom.slim(mixture, texts, eval_data=check, size=0.75, out=tmp_path / "out", **QUIET)
    summary, tokenizer = json.loads((tmp_path / "out" / "summary.json").read_text()), result.tokenizer
    original = transformers.AutoModelForCausalLM.from_pretrained(mixture)
    assert 0.6 < result.model.num_parameters() / original.num_parameters() <= 0.75
    assert summary["quality"]["original"] == pytest.approx(perplexity(original, tokenizer, check), rel=1e-4)
    assert summary["quality"]["score"] == pytest.approx(perplexity(result.model, tokenizer, check), rel=1e-4)
    assert (
        summary["plan"]["taken"] and len(result.examples["generations"]) == 3 and "specialised" in str(result)
    )
    script = (
        "import sys, transformers as t; "
        "t.AutoModelForCausalLM.from_pretrained(sys.argv[1]).generation_config;"
        "assert t.AutoTokenizer.from_pretrained(sys.argv[1]).chat_template and 'lissom' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=True)
    first = load_file(tmp_path / "out" / "model.safetensors")
    lissom.slim(
        mixture, texts, eval_data=check, size=0.75, plan=tmp_path / "out", out=tmp_path / "again", **QUIET
    )
    again = load_file(tmp_path / "again" / "model.safetensors")
    assert all(torch.equal(tensor, again[name]) for name, tensor in first.items())


def test_a_budget_is_kept_and_a_loaded_model_is_left_alone():
    model = toys.decoder("llama")
    before = copy.deepcopy(model.state_dict())
    result = lissom.slim(model, toys.sentences(300), tokenizer=toys.byte_tokenizer(), **QUIET)
    assert result.summary["quality"]["loss"]["value"] <= 10 and result.summary["attempts"]
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_the_final_check_rejects_a_rise_in_perplexity(tmp_path):
    # A random model predicts only its own writing, so only there can a cut do harm.
    model, starts = toys.decoder("llama"), torch.arange(3, 43)[:, None]
    texts = [*model.generate(starts, min_new_tokens=20, max_new_tokens=20, do_sample=False)]
    outline = asdict(replace(outlines.Outline.of(Decoder(model)), layers=(0, 3)))
    plan = {"outline": outline, "tokens": [500] * 4, "steps": 0, "taken": 0, "seed": 0}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    rise = lissom.slim(model, texts, plan=tmp_path / "plan.json", size=0.9, **QUIET).summary["quality"][
        "loss"
    ]["value"]
    assert rise > 10
    with pytest.raises(lissom.BudgetError, match=f"raised perplexity by {rise:.1f}%"):
        lissom.slim(model, texts, plan=tmp_path / "plan.json", **QUIET)


def test_a_speedup_is_timed_before_saving_casts_the_model(tmp_path, monkeypatch):
    toys.decoder("llama").bfloat16().save_pretrained(tmp_path)
    timed = []

    def by_size(decoders, *_):
        timed.extend(one.model.dtype for one in decoders)
        sizes = [one.model.num_parameters() for one in decoders]
        return [Throughput(1e9 / size, 1e8 / size, size / 1e6, 4 * size) for size in sizes]

    for module in (evaluator, throughput):
        monkeypatch.setattr(module, "measure_throughput", by_size)
    options = {"tokenizer": toys.byte_tokenizer(), "precision": "fp32", "minutes": 2}
    result = lissom.slim(tmp_path, toys.sentences(40), speedup=1.2, **options, **QUIET)
    assert len(timed) > 1 and set(timed) == {torch.float32} and result.summary["speed"]["over_pytorch"] >= 1.2


@pytest.mark.parametrize(
    "options, count, message",
    [
        ({"size": 0.01}, 40, "out of reach"),
        ({"min_agreement": 90}, 40, "does not apply"),
        ({}, 5, "it takes 24"),
    ],
)
def test_what_cannot_be_done_is_refused(options, count, message, mixture):
    with pytest.raises(lissom.LissomError, match=message):
        lissom.slim(mixture, toys.sentences(count), **options, **QUIET)
