"""Distils a small CNN into a smaller MLP on MNIST, beside the plain loop that tutorials teach.

python examples/mnist.py [mnist.npz]

With no file, torchvision downloads the data into ./data. A file holds x_train, y_train, x_test and y_test.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import lissom


def read(path: str | None, train: bool) -> tuple[Tensor, Tensor]:
    """Digits (N, 1, 28, 28) from -1 to 1, and their labels."""
    if path:
        part = "train" if train else "test"
        images, labels = (torch.from_numpy(np.load(path)[f"{name}_{part}"]) for name in "xy")
    else:
        from torchvision.datasets import MNIST

        digits = MNIST("data", train, download=True)
        images, labels = digits.data, digits.targets
    return images.view(-1, 1, 28, 28) / 127.5 - 1, labels.long()


def new_teacher() -> nn.Module:
    features = nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(5), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))


def new_student() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def plain_loop(model: nn.Module, images: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Five epochs of Adam. `loss` is given the outputs and the rows that they are for."""
    optimiser = torch.optim.Adam(model.parameters(), 0.001)
    for _ in range(5):
        for rows in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            loss(model(images[rows]), rows).backward()
            optimiser.step()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(path: str | None = None) -> None:
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = read(path, True), read(path, False)
    teacher, plain, distilled = new_teacher(), new_student(), new_student()
    plain_loop(teacher, images, lambda outputs, rows: functional.cross_entropy(outputs, labels[rows]))

    def divergence(outputs: Tensor, rows: Tensor) -> Tensor:
        with torch.no_grad():
            targets = teacher(images[rows]).softmax(1)
        return functional.kl_div(outputs.log_softmax(1), targets, reduction="batchmean")

    results = []
    made = {
        plain: seconds(lambda: plain_loop(plain, images, divergence)),
        distilled: seconds(lambda: results.append(lissom.distill(teacher, distilled, images, device="cpu"))),
    }

    @torch.no_grad()
    def answers(model: nn.Module) -> Tensor:
        return torch.cat([model(batch).argmax(1) for batch in test_images.split(64)])

    for name, model in (("Teacher", teacher), ("Plain loop", plain), ("lissom", distilled)):
        accuracy, inference = (
            (answers(model) == test_labels).double().mean(),
            seconds(lambda own=model: answers(own)),
        )
        trained = f", trained in {made[model]:.1f} s" if model in made else ""
        print(f"{name:<12}{accuracy:.2%}, {1000 * inference:.0f} ms for the test digits{trained}")
    print(
        f"Exporting, tuning and checking it take {seconds(lambda: results[0].model):.1f} s "
        f"more:\n{results[0]}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
