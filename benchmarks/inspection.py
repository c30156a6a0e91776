"""What `inspect` costs, and whether what it says is so.

python benchmarks/inspection.py DATA [CASE ...]
"""

import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import harness

# isort: split
import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy import special, stats

import lissom
from lissom.data.pool import decode
from lissom.data.sources import source_for
from lissom.inspection import heads
from lissom.inspection.dataset import Dataset, observe
from lissom.inspection.subject import Subject
from lissom.runtime.workload import Workload

DEIT, GPT2 = "timm/deit_small_patch16_224.fb_in1k", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUIET = {"quiet": True, "device": "cpu"}


def timed(work: Callable, *arguments: object) -> tuple[object, float]:
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def opened(model: str, data: Path, count: int, **options: object) -> tuple[Subject, list]:
    subject = lissom.inspect(model, data, limit=1, sample=0, **options, **QUIET)._subject
    dataset = Dataset.drawn("", source_for(subject.preprocessing).read(data), count, 0)
    return subject, [dataset.examples[row] for row in dataset.order]


@torch.no_grad()
def overhead(
    model: str, data: Path, count: int, turns: int = 5, attention: bool = True, **options: object
) -> None:
    """The pass of `inspect` against the model alone, with both given tensors or token ids that are ready."""
    subject, examples = opened(model, data, count * turns, no_attention=not attention, **options)
    ratios = []
    for turn in range(turns + 1):
        own = examples[turn % turns :: turns]
        prepared = sorted(decode(own, subject.preprocessing, 1), key=len)
        batches = [subject.batch(prepared[at : at + 8]) for at in range(0, len(own), 8)]
        plain = {"whole": subject.outputs} | ({"no head": subject.blocks} if subject.is_causal else {})
        seconds = [timed(deque, map(run, batches), 0)[1] for run in plain.values()]
        ready = prepared if subject.is_text else torch.cat([batch["pixel_values"] for batch in batches])
        dataset = Dataset.drawn("", source_for(subject.preprocessing).read(ready), None, 0)
        ratios.append(
            timed(observe, subject, dataset, Workload.of(8, None, "cpu"), attention, len)[1]
            / np.array(seconds)
        )
    said = ", ".join(
        f"{ratio:.2f}x ({name})" for name, ratio in zip(plain, np.median(ratios[1:], 0), strict=True)
    )
    print(f"{model} {options or ''}: {said} a plain forward pass", flush=True)


def cost(data: Path, out: Path) -> None:
    overhead(DEIT, data / "flowers/train", 16)
    overhead("microsoft/swin-tiny-patch4-window7-224", data / "flowers/train", 16)
    overhead("sentence-transformers/all-MiniLM-L6-v2", data / "stsb/train.txt", 200)
    overhead(GPT2, data / "text/wiki-train.jsonl", 8, turns=3)


def memory(data: Path, out: Path) -> None:
    for limit in (40, 400):
        words = (
            "inspect",
            DEIT,
            data / "flowers/train",
            "--limit",
            limit,
            "--sample",
            4,
            "--quiet",
            "-o",
            out / "memory",
        )
        print(f"{limit} photos: peak {harness.run(words)[1]:.2f} GB", flush=True)


def importance(data: Path, out: Path) -> None:
    for model, path, count, options in (
        (DEIT, "flowers/train", 16, {}),
        (GPT2, "text/wiki-train.jsonl", 12, {"max_length": 32}),
    ):
        subject, examples = opened(model, data / path, count, **options)
        metric = heads.metric_for(subject, batches := heads.sample_batches(subject, examples))
        estimated, quick = timed(heads.estimate_importance, subject, metric, batches, 0)
        exact, slow = timed(heads.measure_importance, subject, metric, batches, len)
        both = [
            np.concatenate([value for own in side.values() for value in own.values()])
            for side in (estimated, exact)
        ]
        print(
            f"{model}, {count} inputs: rank correlation {stats.spearmanr(*both).statistic:.2f}, "
            f"{slow / quick:.0f}x faster",
            flush=True,
        )


@torch.no_grad()
def parity(data: Path, out: Path) -> None:
    name, photos = "facebook/dinov2-base", sorted((data / "flowers/train").rglob("*.jpg"))[::300]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        [*map(Image.open, photos)], return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    row = np.stack(model(**pixels, output_attentions=True).attentions)[..., 0, 1:].astype(float)
    direct = {
        "entropy": special.entr(row).sum(-1),
        "focus": row.max(-1) / row.mean(-1),
        "variance": row.var(-1),
    }
    for size in (1, 3):
        result = lissom.inspect(name, pixels["pixel_values"], batch_size=size, sample=0, **QUIET)
        error = max(
            np.abs(result.heads[key] / values.mean(1).flatten() - 1).max() for key, values in direct.items()
        )
        print(
            f"{name}, batch {size}: grid {result.maps(layers=0).rollout.shape}, "
            f"largest relative error {error:.0e}",
            flush=True,
        )


def page(data: Path, out: Path) -> None:
    text = " ".join(pd.read_json(data / "text/wiki-train.jsonl", lines=True)["text"][:40])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for tokens in (256, 1024):
            file = (
                lissom.inspect(GPT2, text=text, max_length=tokens, **QUIET).save(out / f"gpt2-{tokens}")
                / "report.html"
            )
            tab, start = browser.new_page(offline=True), time.perf_counter()
            tab.goto(file.resolve().as_uri())
            tab.wait_for_selector("body[data-ready]")
            tab.get_by_label("Layer 5, head 5", exact=True).click()
            tab.get_by_role("heading", name="Layer 5, head 5").wait_for()
            print(
                f"{tokens} tokens: {file.stat().st_size / 1e6:.1f} MB; "
                f"opened and clicked in {time.perf_counter() - start:.2f} s",
                flush=True,
            )
            tab.close()


def experts(data: Path, out: Path) -> None:
    files = [data / "text" / f"{name}.jsonl" for name in ("reviews", "instructions", "code-train")]
    options = {"no_attention": True, "limit": 60, "max_length": 128, **QUIET}
    three = lissom.inspect(GRANITE, *files, sample=8, out=out / "experts", **options)
    reviews = pd.read_json(files[0], lines=True)["text"].tolist()
    halves = [
        half.tolist()
        for half in np.array_split(np.random.default_rng(0).permutation(np.array(reviews, object)), 2)
    ]
    for result in (
        three,
        lissom.inspect(GRANITE, {"half": halves[0], "other half": halves[1]}, sample=0, **options),
    ):
        differing = result.differences.groupby(["a", "b"], sort=False)["p"].agg(lambda p: (p <= 0.05).sum())
        print(f"Layers that differ:\n{differing.to_string()}", flush=True)
    del three, result
    overhead(GRANITE, files[2], 8, turns=3, attention=False)
    direct_count(reviews[0])


@torch.no_grad()
def direct_count(text: str) -> None:
    model, tokenizer = (
        kind.from_pretrained(GRANITE)
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    counts = []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(
            lambda _, __, out: counts.append(out[2].flatten().bincount(minlength=32))
        )
    model(tokenizer(text, return_tensors="pt").input_ids)
    found = lissom.inspect(
        model, text=text, no_attention=True, sample=0, tokenizer=tokenizer, **QUIET
    ).experts["tokens"]
    print(f"Counts equal the routers' own: {found.tolist() == torch.cat(counts[:24]).tolist()}")


CASES = {
    "cost": cost,
    "memory": memory,
    "importance": importance,
    "parity": parity,
    "page": page,
    "experts": experts,
}


def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    CASES[name](data, out)


if __name__ == "__main__":
    harness.main(harness.parser(__doc__, CASES), CASES, measure)
