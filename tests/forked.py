"""Run by test_serving.py: forks again and again, and checks the answers of each child and grandchild."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import torch
import toys

import lissom

SECONDS = 60


def in_child(work):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(SECONDS)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def check(source, options, rounds):
    model = lissom.load(source, device="cpu", threads=2, **options)
    random = np.random.default_rng(0)
    inputs = toys.sentences(9) if model.is_text else [toys.stripes("level", random) for _ in range(9)]
    in_child(lambda: model.predict(inputs[:1]))  # before the parent's first call
    expected = model.predict(inputs)

    def answers(own=model):
        for count in (1, 9):
            np.testing.assert_allclose(own.predict(inputs[:count]), expected[:count], atol=0.1)
        torch.ones(1 << 20).sum()  # large enough for PyTorch's thread pool

    def child():
        answers()
        in_child(answers)
        answers(lissom.load(source, device="cpu", threads=2, **options))

    def serve():
        while not done.is_set():
            answers()

    for _ in range(rounds):
        answers()
        done = threading.Event()
        (busy := threading.Thread(target=serve, daemon=True)).start()
        in_child(lambda: None)
        done.wait(0.05)
        in_child(child)
        assert busy.is_alive()
        done.set()
        busy.join()


if __name__ == "__main__":
    rounds, *cases = sys.argv[1:]
    for case in cases:
        runtime, name = case.split(":", 1)
        if Path(name).is_dir():
            check(name, {"runtime": runtime}, int(rounds))
        else:
            text, photo = {"tokenizer": toys.tokenizer()}, {"mean": [0.5] * 3, "std": [0.5] * 3}
            check(toys.upstream(name), text if name in toys.TEXT_FAMILIES else photo, int(rounds))
        print(case, flush=True)
