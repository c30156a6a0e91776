"""Slims each language model, and scores it beside the usual cut of the same size, in one run.

python benchmarks/language.py DATA [CASE ...]
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import harness
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEST_TOKENS, BASELINE_TOKENS = 20_000, 16_000
Batches = list[dict[str, torch.Tensor]]


def batches(name: str, file: Path, most: int) -> Batches:
    """Texts in a fixed random order, up to about `most` tokens; then grouped by length."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), pd.read_json(file, lines=True)["text"]
    ids = texts.sample(frac=1, random_state=0).map(lambda text: tokenizer(text)["input_ids"][:1024])
    ids = sorted(ids[ids.map(len).cumsum() <= most], key=len)
    pad = {"padding_side": "right", "return_tensors": "pt"}
    return [dict(tokenizer.pad({"input_ids": ids[at : at + 8]}, **pad)) for at in range(0, len(ids), 8)]


def perplexity(model: torch.nn.Module, data: Batches) -> float:
    total = tokens = 0
    for batch in data:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        count = int((labels[:, 1:] >= 0).sum())
        total = total + count * float(model(**batch, labels=labels, use_cache=False).loss)
        tokens = tokens + count
    return math.exp(total / tokens)


def keep_most_used_experts(model: torch.nn.Module, data: Batches, size: float) -> float:
    """For Granite. Each of these cuts the model in place, and returns its size."""
    blocks, total = [layer.block_sparse_moe for layer in model.model.layers], model.num_parameters()
    experts = model.config.num_local_experts
    counts = {block.router: torch.zeros(experts) for block in blocks}

    def count(router: torch.nn.Module, _: object, output: tuple) -> None:
        counts[router] += output[2][real].flatten().bincount(minlength=experts)

    hooks = [router.register_forward_hook(count) for router in counts]
    for batch in data:
        real = batch["attention_mask"].flatten() > 0
        model.model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    each = sum(tensor.numel() for block in blocks for tensor in block.parameters()) / experts
    kept = experts - math.ceil((1 - size) * total / each)
    for block in blocks:
        best = counts[block.router].topk(kept).indices
        block.router.num_experts = block.experts.num_experts = kept
        for tensor in block.parameters():
            tensor.data = tensor.data[best]
    return model.num_parameters() / total


def drop_idlest_layers(model: torch.nn.Module, data: Batches, size: float) -> float:
    """Those whose output has the highest cosine to their input."""
    total, likeness = model.num_parameters(), dict.fromkeys(model.model.layers, 0.0)

    def compare(layer: torch.nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        likeness[layer] += float(torch.cosine_similarity(inputs[0].float(), output.float(), -1)[real].sum())

    hooks = [layer.register_forward_hook(compare) for layer in likeness]
    for batch in data:
        real = batch["attention_mask"] > 0
        model.model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    for layer in sorted(likeness, key=likeness.get, reverse=True):
        if model.num_parameters() > size * total:
            del model.model.layers[list(model.model.layers).index(layer)]
    return model.num_parameters() / total


@dataclass(frozen=True)
class Case:
    model: str
    texts: str
    size: float
    minutes: float
    usual: Callable[[torch.nn.Module, Batches, float], float]


CASES = {
    "granite": Case("ibm-granite/granite-3.1-1b-a400m-instruct", "code", 0.55, 15, keep_most_used_experts),
    "smollm": Case("HuggingFaceTB/SmolLM2-135M-Instruct", "wiki", 0.8, 5, drop_idlest_layers),
}


@torch.no_grad()
def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    case, folder = CASES[name], out / name
    train, test = (data / "text" / f"{case.texts}-{part}.jsonl" for part in ("train", "test"))
    words = "slim", case.model, train, "--size", case.size, "--minutes", case.minutes, "--device", "cpu"
    made, scored = harness.make(words, folder, reuse), batches(case.model, test, TEST_TOKENS)
    model = AutoModelForCausalLM.from_pretrained(case.model)
    total, rows = model.num_parameters(), {"original": (1.0, perplexity(model, scored))}
    size = case.usual(model, batches(case.model, train, BASELINE_TOKENS), case.size)
    rows[case.usual.__name__] = size, perplexity(model, scored)
    model = AutoModelForCausalLM.from_pretrained(folder)
    rows["lissom"] = model.num_parameters() / total, perplexity(model, scored)
    table = pd.DataFrame(rows, ["size", "perplexity"]).T
    table["rise"] = table["perplexity"] - table["perplexity"].iloc[0]
    print(f"\n{name}: {json.loads((folder / 'summary.json').read_text())['description']}")
    print(f"{made}; scored on {sum(len(batch['input_ids']) for batch in scored)} texts")
    print(table.to_string(float_format="{:.3f}".format))
    print(
        f"lissom's rise is {table['rise'].iloc[2] / table['rise'].iloc[1]:.2f} of the usual cut's", flush=True
    )


if __name__ == "__main__":
    harness.main(harness.parser(__doc__, CASES), CASES, measure)
