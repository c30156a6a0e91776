"""Tries small models in the original's place: cheaply fitted first, and the most promising one distilled."""

from collections.abc import Iterator
from typing import NamedTuple

from lissom.compress import pruning
from lissom.compress.compressor import Compressed, Step
from lissom.compress.graph_quantization import QuantizeGraph
from lissom.compress.quantization import Quantize
from lissom.compress.shape import Prune, Shape
from lissom.compress.students.catalogue import LISTED, Student
from lissom.compress.students.fitting import FitHead, TrainStudent
from lissom.compress.students.pretrained import Pretrained
from lissom.compress.students.static import Static, word_table
from lissom.data.images import ImagePreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.search import constants
from lissom.search.candidate import Candidate
from lissom.search.cascades import Composer
from lissom.search.state import CASCADE, SearchState, Strategy


class Tried(NamedTuple):
    model: Compressed  # in float
    candidate: Candidate


class Students(Strategy):
    levers = ("students",)
    replaces = True
    time_share = constants.STUDENTS_TIME

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._words = word_table(self.job.module) if self.job.original.is_text else None
        self._parameters = self.job.parameters - (0 if self._words is None else self._words.numel())
        self._applies = not self.budget.size and self.job.workload.device == "cpu"
        self._serving: list[Tried] = []

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        takes = model.preprocessing
        is_raw = takes.tokenizer if isinstance(takes, TextPreprocessing) else getattr(takes, "mean", None)
        if is_raw and model.task not in ("tokens", "entities"):
            return {}
        return {"students": "a model that gives one vector for a photo or a text"}

    def propose_quickly(self) -> None:
        fitted = (
            [one for student in self._students() for one in self._fitted(student)] if self._applies else []
        )
        self._serving = [one for one in fitted if self._may_serve(one)]

    def propose(self) -> None:
        job = self.job
        # No pooling of words shows how two texts relate.
        is_static = self._words is not None and job.train.pool.queries is None
        if self._applies and is_static and self._parameters >= constants.LEAST_TAUGHT:
            self._static()
        if not self._serving:
            return
        best = self._most_promising(self._serving)
        # A head that was trained on the same classes knows more than a few hundred inputs can teach.
        if any(isinstance(step, FitHead) for step in best.model.steps):
            with self.evaluator.limited_to(constants.WHOLE_STUDENT_TIME if job.original.is_text else 1):
                best = self._most_promising([best, self._distilled(best.model, best.candidate.ms) or best])
        if self._has_time and self._sets_the_pace(best):
            self._shrink(best)

    @property
    def _has_time(self) -> bool:
        return self.evaluator.units_left > constants.STUDENT_UNITS

    def _static(self) -> None:
        """With no stage to pass inputs on to, a short trial shows whether it can be good enough."""
        seconds = constants.STATIC_TIME * self.evaluator.seconds_left
        views = self._views(seconds, constants.STATIC_EPOCHS, 0)
        for count in [*[views // 4] * (CASCADE not in self.state.levers), views]:
            model = self.evaluator.train(self.state.original, Static(Static.passes * count))
            if not self._may_serve(self._add(model)):
                break

    def _may_serve(self, tried: Tried) -> bool:
        """Whether more training could bring it within the budget, or it can be a first stage."""
        return CASCADE in self.state.levers or tried.candidate.budget_used <= constants.STUDENT_REACH

    def _sets_the_pace(self, tried: Tried) -> bool:
        """Whether the result's time would be mostly this student's."""
        one = tried.candidate
        if self.budget.allowed is None:
            return self.state.constraint_ratio(one) > 1
        if CASCADE in self.state.levers:
            return one.ms > constants.STUDENT_PACE * Composer(self.state).best_ms()
        return one.budget_used <= 1

    def _shrink(self, tried: Tried) -> None:
        """Prunes a text student, and quantises a photo student."""
        if not isinstance(module := tried.model.module, Encoder):
            if "int8" in self.state.levers:
                self._add(tried.model, QuantizeGraph())
            return
        kinds = {"mlp": "neurons", "attention": "heads"}
        halves = {
            name: max(1, units // 2)
            for name, units in pruning.widths(module.spec.layers).items()
            if kinds[name.rpartition(".")[2]] in self.state.levers
        }
        if halves:
            shape = Shape.of(pruning.with_units(module.spec, halves))
            self._distilled(self.evaluator.apply(tried.model, Prune(shape)), tried.candidate.ms / 2)

    def _students(self) -> Iterator[Student]:
        """The user's, or else those of the list that are clearly smaller than the original."""
        loaded, takes = self.evaluator.compressor.students, self.job.original.preprocessing
        notes = self.state.notes
        if self.state.students is not None:
            yield from loaded.values()
            return
        for listed in LISTED:
            suits = listed.is_text or (isinstance(takes, ImagePreprocessing) and takes.channels == 3)
            smaller = constants.STUDENT_RATIO * listed.parameters <= self._parameters
            if listed.is_text != self.job.original.is_text or not (suits and smaller and self._has_time):
                continue
            verb = "Loading" if listed.is_cached else "Downloading"
            try:
                with self.evaluator.traced(f"{verb} a student", listed.name):
                    loaded[listed.name] = listed.load()
            except ModelError:
                notes.append(f"The student {listed.name} could not be downloaded, so it was not tried.")
                continue
            if verb == "Downloading":
                notes.append(f"Downloaded the student {listed.name}; --students none downloads nothing.")
            yield loaded[listed.name]

    def _fitted(self, student: Student) -> Iterator[Tried]:
        """From its largest size down: with its own head if that has the classes, or else a fitted one."""
        job, evaluator = self.job, self.evaluator
        places = job.classes.places_in(student.model.classes) if student.model.classes else [-1]
        # Numbers name nothing, so they match by accident.
        own = (
            job.original.task == student.model.task
            and min(places) >= 0
            and not job.classes.names[0].isdigit()
        )
        rows = tuple(map(int, places)) if own and not job.original.is_text else ()
        largest = min(getattr(job.original.preprocessing, "size", [0]))
        for side in dict.fromkeys(min(side, largest) for side in student.sides or (0,)):
            if self._has_time:
                first = Pretrained(student.name, job.original.task, side, rows)
                with evaluator.traced("Fitting a student", first.describe()):
                    model = evaluator.apply(self.state.original, first, *[FitHead()] * (not rows))
                yield (tried := self._add(model))
                if not self._may_serve(tried):
                    break

    def _add(self, model: Compressed, *steps: Step) -> Tried:
        """An encoder is quantised if the original was."""
        state, evaluator = self.state, self.evaluator
        steps += (Quantize(),) * (isinstance(model.module, Encoder) and bool(state.finishing))
        runtime = evaluator.runtime if steps else self.job.baseline.teacher.runtime
        state.candidates.append(evaluator.evaluate(model, steps, runtime=runtime))
        return Tried(model, state.candidates[-1])

    def _most_promising(self, tried: list[Tried]) -> Tried:
        if CASCADE not in self.state.levers:
            return min(tried, key=lambda one: one.candidate.ms * one.candidate.divergence)
        composer = Composer(self.state)
        return min(
            tried,
            key=lambda one: composer.best_ms(
                (one.candidate.outputs, one.candidate.split, 0.99 * one.candidate.ms)
            ),
        )

    def _views(self, seconds: float, epochs: float, student_ms: float) -> int:
        """The batches of random views that fit, if an input takes the teacher's time and `student_ms`."""
        size = self.evaluator.compressor.training_batch
        affordable = 1000 * seconds / size / (self.job.baseline.teacher_ms + student_ms)
        return self.evaluator.afforded(epochs * max(len(self.job.train.pool), 400) / size, affordable)

    def _distilled(self, model: Compressed, ms: float) -> Tried | None:
        """None if there is no time."""
        evaluator = self.evaluator
        seconds = evaluator.seconds_left - 1.5 * evaluator.candidate_seconds
        student_ms = TrainStudent.passes * constants.STUDENT_STEP_COST * evaluator.training_ms(ms)
        views = self._views(seconds, constants.STUDENT_EPOCHS, student_ms)
        if views >= (1 if self.job.original.is_text else constants.LEAST_PHOTO_VIEWS):
            return self._add(evaluator.train(model, TrainStudent(TrainStudent.passes * views)))
        return None
