"""From two models and a course to a trained student."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lissom.data.labels import Classes
from lissom.distilling.checkpoint import Progress
from lissom.distilling.course import Course
from lissom.distilling.examination import Examiner
from lissom.distilling.feeds import Step, first_inputs
from lissom.distilling.losses import Pupil, Targets, terms_for
from lissom.distilling.parties import Party, finished, fitted_head, tapped
from lissom.distilling.plan import MATCHES, Wishes
from lissom.distilling.schooling import Schooling
from lissom.distilling.teaching import Teacher, gains_from_bf16, placed
from lissom.errors import DataError, ModelError, OptionError
from lissom.families import parts
from lissom.families.foreign import Adapted
from lissom.results import Epoch, Task
from lissom.training.crew import Crew
from lissom.training.loop import Lesson, Recipe, Trainer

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

    def run(self, checkpoint: Path | None, report: Callable[[Epoch, float], None]) -> Trained:
        course, wishes, first = (
            self.course,
            self.wishes,
            next(self.course.select.steps(self.course.batch_size)),
        )
        if not any(tensor.requires_grad for tensor in self.student.module.parameters()):
            raise ModelError(
                "the student has no parameter that requires a gradient; unfreeze some, or give another"
            )
        sample = finished(
            self.teacher,
            placed(first.teacher, self.device),
            self.teacher.trial("teacher", placed(first.teacher, self.device)),
        )
        if not sample.isfinite().all():
            raise ModelError("the teacher's outputs are not finite; check its weights and its inputs")
        if sample.ndim < 2:
            raise ModelError(
                f"the teacher gives shape {tuple(sample.shape)}; give a row of outputs for each input"
            )
        task = MATCHES[wishes.match] if wishes.match else self.teacher.task or parts.task_of(sample.shape[-1])
        named = 0 if task in ("embedding", "tokens") else sample.shape[-1]
        classes = self.teacher.classes if len(self.teacher.classes or ()) == named else None
        self._classes = classes or Classes.named(map(str, range(0 if self.teacher.decoder else named)))
        if wishes.label_weight and (task != "classes" or sample.ndim > 2 or self.teacher.decoder):
            raise OptionError("--label-weight is for single-label classifiers; drop it")
        if wishes.label_weight and not (self.labelled and any(label is not None for label in first.labels)):
            raise DataError("--label-weight needs labels, and the data has none; drop it, or give some")
        if task == "classes" and self.labelled and sample.ndim == 2 and not self.teacher.decoder:
            self._classes.match([*dict.fromkeys(getattr(course.train, "labels", first.labels))])

        self._teacher = Teacher(self.teacher, [theirs for _, theirs in wishes.pairs], self.device)
        student = self.student = replace(self._fitted(first, sample, task), task=task, classes=self._classes)
        ours = [own for own, _ in wishes.pairs]
        with tapped(student, ours) as states:
            student.trial("student", placed(first.student, self.device))
        theirs = self._teacher.run(first.teacher)[1:] if ours else []
        if any(len(state) != len(first.keys) for state in (*states, *theirs)):
            raise OptionError("--hidden needs modules that give a row for each input, as whole blocks do")
        pupil = Pupil(
            student, ours, [(a.shape[2], b.shape[2]) for a, b in zip(states, theirs, strict=True)]
        ).to(self.device)

        epochs, rate, temperature = (
            wishes.epochs_for(student),
            wishes.rate_for(student),
            wishes.temperature_for(student),
        )
        terms = terms_for(task, temperature, wishes.label_weight, bool(ours), sample.float())
        steps = epochs * course.train.step_count(course.batch_size)
        trainer = Trainer(
            pupil,
            terms,
            Recipe(steps, rate, gains_from_bf16(student, self.device), wishes.optimiser),
            self.crew,
        )
        examiner = Examiner(task, self._classes, bool(self.teacher.decoder), self.labelled)
        held_out = Teacher(self.teacher, [own for _, own in wishes.pairs], self.device)

        @torch.no_grad()
        def examine() -> tuple[float, str, float]:
            total = 0.0

            def answers() -> Iterator[tuple[Step, Tensor, Tensor]]:
                nonlocal total
                for step in course.select.steps(course.batch_size):
                    lesson = self._lesson(step, True, held_out)
                    outputs = pupil(**lesson.inputs)
                    total += len(step.keys) * sum(
                        float(term(outputs, lesson.targets)) for term in terms.values()
                    )
                    yield step, outputs[0].nan_to_num(), lesson.targets.outputs

            quality = examiner.assess(answers())
            return total / course.select.inputs, quality.measure, quality.score

        optimiser = (
            wishes.optimizer
            if isinstance(wishes.optimizer, str)
            else getattr(wishes.optimizer, "__name__", "custom")
        )
        settings: dict[str, object] = {
            "epochs": epochs,
            "steps": steps,
            "batch_size": course.batch_size,
            "learning_rate": rate,
        }
        settings |= {"optimizer": optimiser, "temperature": temperature, "label_weight": wishes.label_weight}
        settings |= {"task": task, "hidden": wishes.pairs, "seed": self.seed}
        schooling = Schooling(
            pupil,
            trainer,
            course.train,
            course.batch_size,
            epochs,
            self._lesson,
            examine,
            self.crew,
            self.seed,
            self.device,
            checkpoint,
            self.announce,
            report,
        )
        progress, notes = schooling.run(self._identity(settings, pupil) if checkpoint else "")
        return Trained(student, examiner, progress, settings, notes)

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
