"""From two models and a course to a trained student."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lissom.data.labels import Classes
from lissom.distilling.checkpoint import Progress
from lissom.distilling.course import Course
from lissom.distilling.examination import Examiner
from lissom.distilling.feeds import Step, first_inputs
from lissom.distilling.losses import Pupil, Targets, terms_for
from lissom.distilling.parties import Party, finished, fitted_head, prefer_channels_last, tapped
from lissom.distilling.plan import MATCHES, Wishes
from lissom.distilling.schooling import Schooling
from lissom.distilling.teaching import Teacher, gains_from_bf16, placed
from lissom.errors import ModelError, OptionError
from lissom.families import parts
from lissom.families.foreign import Adapted
from lissom.results import Epoch, Task
from lissom.training.crew import Crew
from lissom.training.loop import Lesson, LossTerm, Recipe, Trainer

_HEAD_INPUTS = 1000


@dataclass(frozen=True)
class Trained:
    student: Party  # with its task and classes
    examiner: Examiner
    progress: Progress
    settings: dict[str, object]
    notes: list[str]


@dataclass
class Session:
    teacher: Party
    student: Party
    course: Course
    wishes: Wishes
    labelled: bool
    crew: Crew
    seed: int
    device: str
    announce: Callable[[str], None]

    def run(
        self, checkpoint: Path | None, report: Callable[[Epoch, float], None], stopping: Callable[[], bool]
    ) -> Trained:
        course, wishes, first = (
            self.course,
            self.wishes,
            next(self.course.select.steps(self.course.batch_size)),
        )
        if not any(tensor.requires_grad for tensor in self.student.module.parameters()):
            raise ModelError(
                "the student has no parameter that requires a gradient; unfreeze some, or give another"
            )
        task, sample = self._settle_task(first)
        self._teacher, self._examining = (
            Teacher(self.teacher, [own for _, own in wishes.pairs], self.device) for _ in range(2)
        )
        student = replace(self._fitted(first, sample, task), task=task, classes=self._classes)
        for party in (self.teacher, student):
            prefer_channels_last(party)
        pupil, examiner = (
            self._pupil(student, first),
            Examiner(task, self._classes, bool(student.decoder), self.labelled),
        )

        epochs, rate, temperature = (
            wishes.epochs_for(student, course.train.inputs),
            wishes.rate_for(student),
            wishes.temperature_for(student),
        )
        terms = terms_for(task, temperature, wishes.label_weight, bool(wishes.pairs), sample.detach().float())
        steps = epochs * course.train.step_count(course.batch_size)
        optimiser_name, optimiser = wishes.optimiser_for(student)
        recipe = Recipe(steps, rate, gains_from_bf16(student, self.device), optimiser)
        settings: dict[str, object] = {
            "epochs": epochs,
            "steps": steps,
            "batch_size": course.batch_size,
            "learning_rate": rate,
            "optimizer": optimiser_name,
            "temperature": temperature,
            "label_weight": wishes.label_weight,
            "task": task,
            "hidden": wishes.pairs,
            "seed": self.seed,
        }
        schooling = Schooling(
            pupil=pupil,
            trainer=Trainer(pupil, terms, recipe, self.crew),
            feed=course.train,
            batch_size=course.batch_size,
            epochs=epochs,
            lesson=self._lesson,
            examine=partial(self._examine, pupil, terms, examiner),
            crew=self.crew,
            seed=self.seed,
            device=self.device,
            checkpoint=checkpoint,
            announce=self.announce,
            report=report,
            stopping=stopping,
        )
        progress, notes = schooling.run(self._identity(settings, pupil) if checkpoint else "")
        return Trained(student, examiner, progress, settings | {"processes": self.crew.size}, notes)

    def _settle_task(self, first: Step) -> tuple[Task, Tensor]:
        """What the teacher's outputs are, and some of them. Labels that cannot be used are refused."""
        teacher, wishes, batch = self.teacher, self.wishes, placed(first.teacher, self.device)
        sample = finished(teacher, batch, teacher.trial("teacher", batch))
        if sample.ndim < 2 or not sample.isfinite().all():
            raise ModelError(
                "the teacher must give a row of finite outputs for each input; check it, and its inputs"
            )
        task = MATCHES[wishes.match] if wishes.match else teacher.task or parts.task_of(sample.shape[-1])
        named = 0 if task in ("embedding", "tokens") or teacher.decoder else sample.shape[-1]
        own = teacher.classes if len(teacher.classes or ()) == named else None
        self._classes = own or Classes.named(map(str, range(named)))
        labels = dict.fromkeys(getattr(self.course.train, "labels", first.labels) if self.labelled else ())
        if classifies := task == "classes" and named and sample.ndim == 2:
            self._classes.match([*labels])
        if wishes.label_weight and not (classifies and labels.keys() - {None}):
            raise OptionError("--label-weight needs labels, and a single-label classifier; drop it")
        return task, sample

    def _pupil(self, student: Party, first: Step) -> Pupil:
        names = [own for own, _ in self.wishes.pairs]
        with tapped(student, names) as ours:
            student.trial("student", placed(first.student, self.device))
        theirs = self._teacher.run(first.teacher)[1:] if names else []
        if any(len(state) != len(first.keys) for state in (*ours, *theirs)):
            raise OptionError("--hidden needs modules that give a row for each input, as whole blocks do")
        return Pupil(
            student, names, [(a.shape[2], b.shape[2]) for a, b in zip(ours, theirs, strict=True)]
        ).to(self.device)

    @torch.no_grad()
    def _examine(
        self, pupil: Pupil, terms: Mapping[str, LossTerm], examiner: Examiner
    ) -> tuple[float, str, float]:
        select, losses = self.course.select, []

        def answers() -> Iterator[tuple[Step, Tensor, Tensor]]:
            for step in select.steps(self.course.batch_size):
                lesson = self._lesson(step, True, self._examining)
                outputs = pupil(**lesson.inputs)
                losses.append(
                    len(step.keys) * sum(float(term(outputs, lesson.targets)) for term in terms.values())
                )
                yield step, outputs[0].nan_to_num(), lesson.targets.outputs

        quality = examiner.assess(answers())
        return sum(losses) / select.inputs, quality.measure, quality.score

    def _identity(self, settings: dict[str, object], pupil: Pupil) -> str:
        """A user's student starts from new random weights in each process, so only its shapes count."""
        shapes = [(name, tuple(x.shape)) for name, x in pupil.state_dict().items()]
        digest = hashlib.sha256(repr((settings, shapes, self.student.name, self.course.fingerprint)).encode())
        for tensor in self.teacher.module.state_dict().values():
            digest.update(tensor.flatten()[:4096].double().numpy(force=True).tobytes())
        return digest.hexdigest()

    def _lesson(self, step: Step, remember: bool, teacher: Teacher | None = None) -> Lesson:
        outputs, *hidden = (teacher or self._teacher).answer(step, remember)
        inputs, labels = placed(step.student, self.device), None
        if self.wishes.label_weight:
            labels = torch.from_numpy(self._classes.match(step.labels)).to(self.device)
        with torch.no_grad():
            outputs = finished(self.teacher, inputs, outputs).float()
        return Lesson(inputs, Targets(outputs, hidden, labels, inputs.get("attention_mask")), step.share)

    def _fitted(self, first: Step, sample: Tensor, task: Task) -> Party:
        """The student, with outputs of the teacher's kind and shape."""
        student, batch = self.student, placed(first.student, self.device)
        own = finished(student, batch, student.trial("student", batch))
        alike = own.shape == sample.shape
        same_classes = (
            student.classes
            and self._classes
            and [*student.classes.places_in(self._classes)] == [*range(len(self._classes))]
        )
        if student.refit and sample.ndim == 2 and not (alike and student.task == task and same_classes):
            body, headed = student.refit()
        elif task == "embedding" and not alike and own.ndim == sample.ndim == 2:
            body, headed = student.module, lambda linear, task: Adapted(student.root, linear)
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
        with (
            torch.no_grad(),
            torch.autocast(
                torch.device(self.device).type, torch.bfloat16, enabled=gains_from_bf16(student, self.device)
            ),
        ):
            pairs = [
                (
                    body.eval()(**placed(step.student, self.device)).float(),
                    self._teacher.answer(step, self.crew.size == 1)[0],
                )
                for step in first_inputs(self.course.train, self.course.batch_size, _HEAD_INPUTS)
            ]
        module = headed(fitted_head(*map(torch.cat, zip(*pairs, strict=True))), task)
        return replace(student, module=module, root=getattr(module, "model", module))
