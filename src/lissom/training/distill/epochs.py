"""Training in epochs: evaluate after each, keep the best weights, and leave checkpoints."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lissom.errors import ModelError
from lissom.results import Epoch
from lissom.training import checkpoint
from lissom.training.checkpoint import Progress, Tensors
from lissom.training.distill.feeds import Feed, FeedBatch
from lissom.training.loop import Trainer, TrainingBatch
from lissom.training.processes import ProcessGroup

CHECKPOINT_SECONDS = 30.0


@contextmanager
def own_randomness(seed: int, device: str) -> Iterator[None]:
    """Seeds the global generators, and puts the user's back afterwards."""
    states = random.getstate(), np.random.get_state()
    gpus = [torch.device(device).index or 0] if device != "cpu" else []
    try:
        with torch.random.fork_rng(gpus):
            reseed(seed, device)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def reseed(seed: int, device: str) -> None:
    own = (
        torch.default_generator
        if device == "cpu"
        else torch.cuda.default_generators[torch.device(device).index or 0]
    )
    own.manual_seed(seed)


def _copied(module: nn.Module) -> Tensors:
    return {name: x.detach().to("cpu", copy=True) for name, x in module.state_dict().items()}


@dataclass
class EpochTrainer:
    projected: nn.Module
    trainer: Trainer
    feed: Feed
    batch_size: int
    epochs: int
    train_batch: Callable[
        [FeedBatch, bool], TrainingBatch
    ]  # told whether the teacher may remember its answer
    evaluate: Callable[[], tuple[float, str, float]]  # the held-out loss, a measure, and its score
    processes: ProcessGroup
    seed: int
    device: str
    checkpoint: Path | None
    announce: Callable[[str], None]
    report: Callable[[Epoch, float], None]  # with the seconds left
    stopping: Callable[[], bool]  # whether the user has asked for a stop

    def run(self, identity: str) -> tuple[Progress, list[str]]:
        """Leaves the best weights in the projected. Returns the epochs, and notes on anything unusual."""
        progress, self._best, notes = Progress(identity), dict[str, torch.Tensor](), []
        if saved := self.processes.broadcast(
            self.processes.is_main and self.checkpoint and self._read(self.checkpoint, identity)
        ):
            if isinstance(saved, Exception):
                raise saved
            progress, parts = saved
            self.projected.load_state_dict(parts["student"])
            self.trainer.restore(parts["trainer"])
            self._best = parts.get("best", {})
            notes.append(f"Resumed from a checkpoint in epoch {len(progress.epochs) + 1}.")
            self._refill_cache(len(progress.epochs))
        self._saved_at, self._saved_step = time.monotonic(), self.trainer.step
        self._stopped = False
        try:
            while len(progress.epochs) < self.epochs:
                if not self._epoch(progress):
                    self._after_divergence(progress, notes)
                    break
        except KeyboardInterrupt:
            if not self._best or (self.processes.size > 1 and not self._stopped):
                raise
            progress.interrupted = True
            resume = "; run the same command again to resume" * bool(self.checkpoint)
            notes.append(f"Training was interrupted, so this is the best epoch by then{resume}.")
        if self._best:
            self.projected.load_state_dict(self._best)
        return progress, notes

    @staticmethod
    def _read(path: Path, identity: str) -> tuple[Progress, dict[str, Tensors]] | Exception | None:
        """An error is returned, so that every process hears of it."""
        try:
            return checkpoint.read(path, identity)
        except Exception as error:
            return error

    def _after_divergence(self, progress: Progress, notes: list[str]) -> None:
        where = f"The loss was not finite at step {self.trainer.step + 1}"
        if not self.trainer.step:
            raise ModelError(f"{where.lower()}; check the inputs and both models' outputs")
        kept = f"epoch {progress.best_epoch}, the best before it" if self._best else "the last good step"
        notes.append(f"{where}, so training stopped there and kept {kept}; try a lower learning rate.")

    def _refill_cache(self, epochs: int) -> None:
        """Has the teacher answer what it had before the kill, in the same batches, and so round alike."""
        for epoch in range(min(epochs, self.feed.fresh_epochs)):
            self.announce(f"Resuming: running the teacher again (epoch {epoch + 1})")
            for step in self.feed.steps(self.batch_size, epoch, self.processes):
                self.train_batch(step, True)

    def _batches(self, epoch: int) -> Iterator[TrainingBatch]:
        for number, step in enumerate(self.feed.steps(self.batch_size, epoch, self.processes)):
            train_batch = self.train_batch(step, epoch < self.feed.fresh_epochs)
            reseed(hash((self.seed, epoch, number, self.processes.rank)) % 2**63, self.device)
            yield train_batch

    def _epoch(self, progress: Progress) -> bool:
        """False if the loss stopped being finite."""
        number = len(progress.epochs) + 1
        started = time.monotonic()
        total = self.feed.step_count(self.batch_size)
        batches, resumed = self._batches(number - 1), progress.steps
        for _ in islice(batches, progress.steps):
            pass

        def due(step: int) -> bool:
            done = progress.steps + step - self._first_step
            self.announce(f"Training epoch {number} of {self.epochs} ({done} of {total} steps)")
            waited = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
            return self.stopping() or (bool(self.checkpoint) and waited and step > self._saved_step)

        while True:
            self._first_step = self.trainer.step
            history = self.trainer.run(batches, due)
            progress.steps += history.steps
            progress.loss += sum(
                self.processes.gather(sum(sum(losses.values()) for losses in history.losses))
            )
            if not history.stopped:
                break
            self._save(progress)
            # Between steps, so that the checkpoint is whole and every process stops at the same one.
            if self.processes.broadcast(self.stopping()):
                self._stopped = True
                raise KeyboardInterrupt
        if history.diverged or not math.isfinite(
            (
                evaluated := self.processes.broadcast(
                    self.evaluate() if self.processes.is_main else (0.0, "", 0.0)
                )
            )[0]
        ):
            return False
        epoch = Epoch(number, progress.loss / max(progress.steps, 1), *evaluated, time.monotonic() - started)
        if all(epoch.held_out_loss < earlier.held_out_loss for earlier in progress.epochs):
            self._best, progress.best_epoch = _copied(self.projected), number
        self.report(epoch, (self.epochs - number) * epoch.seconds * total / max(total - resumed, 1))
        progress.epochs.append(epoch)
        progress.steps, progress.loss = 0, 0.0
        if epoch.seconds > CHECKPOINT_SECONDS / 30:
            self._save(progress)
        return True

    def _save(self, progress: Progress) -> None:
        if self.checkpoint and self.processes.is_main:
            parts = {
                "student": self.projected.state_dict(),
                "trainer": self.trainer.tensors(),
                "best": self._best,
            }
            checkpoint.write(self.checkpoint, progress, parts)
        self._saved_at, self._saved_step = time.monotonic(), self.trainer.step
