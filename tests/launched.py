"""Run by test_processes.py, alone and as two processes. No count of inputs divides evenly."""

import sys
from pathlib import Path

import torch
import toys
from test_distill import network, points

import lissom
from lissom.compress import distillation
from lissom.compress.decoder import distillation as decoder_distillation

QUIET = {"quiet": True, "device": "cpu", "threads": 1}


def work(given, out):
    # Half precision would hide a wrong weighting among its rounding.
    distillation.has_fast_bf16 = decoder_distillation.has_fast_bf16 = lambda device: False
    lissom.distill(
        network(8), network(16, seed=1), points(203), batch_size=17, epochs=3, out=out / "student", **QUIET
    )
    texts = {"a": toys.sentences(21), "b": toys.sentences(1, seed=1)}
    lissom.inspect(given / "mixture", texts, sample=2, out=out / "inspection", **QUIET)
    lissom.slim(
        given / "dense",
        toys.sentences(201),
        size=1,
        plan=given / "language.json",
        out=out / "language",
        **QUIET,
    )
    pixels = torch.randn(81, 3, 48, 48, generator=torch.manual_seed(0))
    lissom.slim(
        toys.upstream("timm-vit"),
        pixels,
        min_agreement=2,
        plan=given / "encoder.json",
        out=out / "encoder",
        **QUIET,
    )


if __name__ == "__main__":
    work(*map(Path, sys.argv[1:]))
