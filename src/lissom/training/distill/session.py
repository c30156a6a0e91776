"""Trains a student on its teacher's outputs."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lissom.data.labels import Classes
from lissom.errors import ModelError, OptionError
from lissom.models.interface import Signature
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.results import Epoch, Task
from lissom.runtime.workload import keep_working_memory
from lissom.training.checkpoint import Progress
from lissom.training.distill import heads
from lissom.training.distill.config import MATCHES, DistillConfig
from lissom.training.distill.epochs import EpochTrainer
from lissom.training.distill.evaluation import Scorer
from lissom.training.distill.feeds import FeedBatch, first_inputs
from lissom.training.distill.running import (
    ProjectedStudent,
    autocast,
    finished,
    gains_from_bf16,
    outputs_and_hidden,
    placed,
    prefer_channels_last,
    tapped,
)
from lissom.training.distill.splits import DistillSplits
from lissom.training.loop import LossTerm, Trainer, TrainingBatch, TrainingConfig
from lissom.training.losses import Targets, terms_for
from lissom.training.processes import ProcessGroup
from lissom.training.ridge import fitted_linear
from lissom.training.teacher_cache import TeacherCache

_HEAD_INPUTS = 1000


@dataclass(frozen=True)
class Trained:
    student: Model  # with its task and classes
    scorer: Scorer
    progress: Progress
    settings: dict[str, object]
    notes: list[str]


@dataclass
class Session:
    teacher: Model
    student: Model
    keeps_head: bool  # whether the student is a loaded module, which is trained as it is
    splits: DistillSplits
    config: DistillConfig
    labelled: bool
    processes: ProcessGroup
    seed: int
    device: str
    announce: Callable[[str], None]

    def run(
        self, checkpoint: Path | None, report: Callable[[Epoch, float], None], stopping: Callable[[], bool]
    ) -> Trained:
        splits = self.splits
        config = self.config
        first = next(self.splits.select.steps(self.splits.batch_size))
        if not any(tensor.requires_grad for tensor in self.student.module.parameters()):
            raise ModelError(
                "the student has no parameter that requires a gradient; unfreeze some, or give another"
            )
        task, sample = self._settle_task(first)
        keep_working_memory()
        teacher = partial(outputs_and_hidden, self.teacher, [own for _, own in config.pairs], self.device)
        self._teacher, self._evaluating = TeacherCache(teacher), TeacherCache(teacher)
        student = replace(self._fitted(first, sample, task), signature=Signature(task), classes=self._classes)
        for model in (self.teacher, student):
            prefer_channels_last(model)
        projected = self._projected(student, first)
        scorer = Scorer(task, self._classes, bool(student.decoder), self.labelled)

        epochs = config.epochs_for(student, splits.train.inputs)
        rate = config.rate_for(student)
        temperature = config.temperature_for(student)
        terms = terms_for(task, temperature, config.label_weight, bool(config.pairs), sample.detach().float())
        steps = epochs * splits.train.step_count(splits.batch_size)
        optimiser_name, optimiser = config.optimiser_for(student)
        training = TrainingConfig(steps, rate, gains_from_bf16(student, self.device), optimiser)
        settings: dict[str, object] = {
            "epochs": epochs,
            "steps": steps,
            "batch_size": splits.batch_size,
            "learning_rate": rate,
            "optimizer": optimiser_name,
            "temperature": temperature,
            "label_weight": config.label_weight,
            "task": task,
            "hidden": config.pairs,
            "seed": self.seed,
        }
        epoch_trainer = EpochTrainer(
            projected=projected,
            trainer=Trainer(projected, terms, training, self.processes),
            feed=splits.train,
            batch_size=splits.batch_size,
            epochs=epochs,
            train_batch=self._train_batch,
            evaluate=partial(self._evaluate, projected, terms, scorer),
            processes=self.processes,
            seed=self.seed,
            device=self.device,
            checkpoint=checkpoint,
            announce=self.announce,
            report=report,
            stopping=stopping,
        )
        progress, notes = epoch_trainer.run(self._identity(settings, projected) if checkpoint else "")
        return Trained(student, scorer, progress, settings | {"processes": self.processes.size}, notes)

    def _settle_task(self, first: FeedBatch) -> tuple[Task, Tensor]:
        """What the teacher's outputs are, and some of them. Labels that cannot be used are refused."""
        teacher, config, batch = self.teacher, self.config, placed(first.teacher, self.device)
        sample = finished(teacher, batch, teacher.try_on(batch, "teacher"))
        if sample.ndim < 2 or not sample.isfinite().all():
            raise ModelError(
                "the teacher must give a row of finite outputs for each input; check it, and its inputs"
            )
        task = MATCHES[config.match] if config.match else teacher.with_outputs(sample).task
        named = 0 if task in ("embedding", "tokens") or teacher.decoder else sample.shape[-1]
        own = teacher.classes if len(teacher.classes) == named else None
        self._classes = own or Classes.named(map(str, range(named)))
        labels = dict.fromkeys(getattr(self.splits.train, "labels", first.labels) if self.labelled else ())
        if classifies := task == "classes" and named and sample.ndim == 2:
            self._classes.match([*labels])
        if config.label_weight and not (classifies and labels.keys() - {None}):
            raise OptionError("--label-weight needs labels, and a single-label classifier; drop it")
        return task, sample

    def _projected(self, student: Model, first: FeedBatch) -> ProjectedStudent:
        names = [own for own, _ in self.config.pairs]
        with tapped(student, names) as ours:
            student.try_on(placed(first.student, self.device), "student")
        theirs = self._teacher.teacher(first.teacher)[1:] if names else []
        if any(len(state) != len(first.keys) for state in (*ours, *theirs)):
            raise OptionError("--hidden needs modules that give a row for each input, as whole blocks do")
        return ProjectedStudent(
            student, names, [(a.shape[2], b.shape[2]) for a, b in zip(ours, theirs, strict=True)]
        ).to(self.device)

    @torch.no_grad()
    def _evaluate(
        self, projected: ProjectedStudent, terms: Mapping[str, LossTerm], scorer: Scorer
    ) -> tuple[float, str, float]:
        select, losses = self.splits.select, []

        def answers() -> Iterator[tuple[FeedBatch, Tensor, Tensor]]:
            for step in select.steps(self.splits.batch_size):
                train_batch = self._train_batch(step, True, self._evaluating)
                outputs = projected(**train_batch.inputs)
                losses.append(
                    len(step.keys) * sum(float(term(outputs, train_batch.targets)) for term in terms.values())
                )
                yield step, outputs[0].nan_to_num(), train_batch.targets.outputs

        quality = scorer.assess(answers())
        return sum(losses) / select.inputs, quality.measure, quality.score

    def _identity(self, settings: dict[str, object], projected: ProjectedStudent) -> str:
        """A user's student starts from new random weights in each process, so only its shapes count."""
        shapes = [(name, tuple(x.shape)) for name, x in projected.state_dict().items()]
        digest = hashlib.sha256(repr((settings, shapes, self.student.name, self.splits.fingerprint)).encode())
        for tensor in self.teacher.module.state_dict().values():
            digest.update(tensor.flatten()[:4096].double().numpy(force=True).tobytes())
        return digest.hexdigest()

    def _train_batch(
        self, step: FeedBatch, remember: bool, teacher: TeacherCache | None = None
    ) -> TrainingBatch:
        outputs, *hidden = (teacher or self._teacher).outputs(
            placed(step.teacher, self.device), step.keys, remember
        )
        inputs, labels = placed(step.student, self.device), None
        if self.config.label_weight:
            labels = torch.from_numpy(self._classes.match(step.labels)).to(self.device)
        with torch.no_grad():
            outputs = finished(self.teacher, inputs, outputs).float()
        return TrainingBatch(
            inputs, Targets(outputs, hidden, labels, inputs.get("attention_mask")), step.share
        )

    def _fitted(self, first: FeedBatch, sample: Tensor, task: Task) -> Model:
        """The student, with outputs of the teacher's kind and shape."""
        student, batch = self.student, placed(first.student, self.device)
        own = finished(student, batch, student.try_on(batch, "student"))
        alike, by_token = own.shape == sample.shape, task == "entities"
        if by_token and not torch.equal(first.student["input_ids"], first.teacher["input_ids"]):
            raise ModelError(
                "a token classifier's student must read its tokens; give one with its vocabulary"
            )
        same_classes = (
            student.classes
            and self._classes
            and [*student.classes.places_in(self._classes)] == [*range(len(self._classes))]
        )
        if (
            not (self.keeps_head or student.decoder)
            and (sample.ndim == 2 or (by_token and isinstance(student.module, Encoder)))
            and not (alike and student.task == task and same_classes)
        ):
            body, headed = heads.headless(student.module, by_token)
        elif task == "embedding" and not alike and own.ndim == sample.ndim == 2:
            body, headed = heads.extended(student.module.get_submodule("model"))
        elif alike:
            return student
        else:
            way_out = "make their last layers alike, or use match='embedding'"
            raise ModelError(
                f"the student gives outputs of shape {tuple(own.shape[1:])} and the teacher "
                f"{tuple(sample.shape[1:])}; "
                + ("give two language models of one vocabulary" if student.decoder else way_out)
            )
        self.announce("Fitting the student's head to the teacher's outputs")
        with torch.no_grad(), autocast(student, self.device):
            pairs = [
                (
                    body.eval()(**placed(step.student, self.device)).float(),
                    self._teacher.outputs(
                        placed(step.teacher, self.device), step.keys, self.processes.size == 1
                    )[0],
                )
                for step in first_inputs(self.splits.train, self.splits.batch_size, _HEAD_INPUTS)
            ]
        if by_token:
            pairs = [(ours[real], theirs[real]) for ours, theirs in pairs for real in [theirs.ne(0).any(2)]]
        features, targets = map(torch.cat, zip(*pairs, strict=True))
        module = headed(fitted_linear(features, targets), task)
        return student.with_module(module)
