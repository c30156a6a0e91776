"""Distils DINOv2-small into ResNet-18, and scores both beside the untouched student.

python benchmarks/distilling.py DATA
"""

from pathlib import Path

import harness

# isort: split
import cases
import numpy as np
import photos
import timm
import torch

import lissom

STUDENT = "timm/resnet18.a1_in1k"


@torch.no_grad()
def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    case, folder = cases.CASES[name], out / f"{name}-distilled"
    made = harness.make(("distill", case.model, STUDENT, data / case.train, "--device", "cpu"), folder, reuse)
    task = case.task(case, data)
    untouched = timm.create_model(f"hf-hub:{STUDENT}", pretrained=True, num_classes=0).eval()
    own, scores = photos.image_encoder(STUDENT, untouched), []
    for role, model, encode in (
        ("teacher", task.model, task.encode),
        ("untouched", untouched, own),
        ("distilled", lissom.load(folder), own),
    ):
        batches = (
            encode(task.inputs[start : start + 16])["pixel_values"]
            for start in range(0, len(task.inputs), 16)
        )
        scores.append(
            task.score(task.outcomes(np.concatenate([model(torch.from_numpy(batch)) for batch in batches])))
        )
        print(f"{role:<10}{scores[-1]:.1f}", flush=True)
    print(f"{made}; it closes {(scores[2] - scores[1]) / (scores[0] - scores[1]):.0%} of the gap")


if __name__ == "__main__":
    harness.main(harness.parser(__doc__, ["flowers"]), ["flowers"], measure)
