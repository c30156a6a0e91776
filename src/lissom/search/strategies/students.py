"""Tries small models in the original's place: cheaply fitted first, and the most promising one distilled."""

from collections.abc import Iterator

from lissom.compress.compressor import Compressed, Step
from lissom.compress.quantization import Quantize
from lissom.compress.students.catalogue import LISTED, Student
from lissom.compress.students.fitting import FitHead, TrainStudent
from lissom.compress.students.pretrained import Pretrained
from lissom.compress.students.static import Static, word_table
from lissom.data.images import ImagePreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.runtime.cascade import DECIDING
from lissom.search import constants
from lissom.search.candidate import Candidate
from lissom.search.cascades import Composer
from lissom.search.state import Strategy


class Students(Strategy):
    levers = ("students",)
    time_share = constants.STUDENTS_TIME

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        takes = model.preprocessing
        is_raw = takes.tokenizer if isinstance(takes, TextPreprocessing) else getattr(takes, "mean", None)
        if is_raw and model.task in (*DECIDING, "regression"):
            return {}
        return {"students": "a classifier or a regression head that takes photos or texts"}

    def propose(self) -> None:
        job, words = self.job, word_table(self.job.module) if self.job.original.is_text else None
        self._parameters = job.parameters - (0 if words is None else words.numel())
        if self.budget.size or job.workload.device != "cpu":
            return
        if words is not None and self._parameters >= constants.LEAST_TAUGHT:
            views = self._views(
                constants.STATIC_TIME * self.evaluator.seconds_left, constants.STATIC_EPOCHS, 0
            )
            self._add(self.evaluator.train(self.state.original, Static(Static.passes * views)))
        fitted = [self._add(model) for student in self._students() for model in self._fitted(student)]
        if fitted and self.evaluator.candidates_left > 2:
            self._distil(self._most_promising(fitted))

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
            if listed.is_text != self.job.original.is_text or not (
                suits and smaller and self.evaluator.candidates_left > 1
            ):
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

    def _fitted(self, student: Student) -> Iterator[Compressed]:
        """At each size: with its own head if that has the original's classes, or else with a fitted one."""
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
            if evaluator.candidates_left > 1:
                first = Pretrained(student.name, job.original.task, side, rows)
                with evaluator.traced("Fitting a student", first.describe()):
                    model = evaluator.apply(self.state.original, first, *[FitHead()] * (not rows))
                yield model

    def _add(self, model: Compressed) -> tuple[Compressed, Candidate]:
        """An encoder is quantised if the original was. Int8 gains a convolutional student little."""
        state, teacher = self.state, self.job.baseline.teacher
        rounds = isinstance(model.module, Encoder) and bool(state.finishing)
        steps: list[Step] = [Quantize()] * rounds
        runtime = self.evaluator.runtime if rounds else teacher.runtime
        state.candidates.append(self.evaluator.evaluate(model, steps, runtime=runtime))
        return model, state.candidates[-1]

    def _most_promising(self, fitted: list[tuple[Compressed, Candidate]]) -> tuple[Compressed, Candidate]:
        if len(fitted) == 1 or self.job.original.task not in DECIDING:
            return min(fitted, key=lambda one: one[1].ms * one[1].divergence)
        composer = Composer(self.state)
        return min(fitted, key=lambda one: composer.best_ms(one[1].outputs, 0.99 * one[1].ms))

    def _views(self, seconds: float, epochs: float, student_ms: float) -> int:
        """The batches of random views that fit, if an input takes the teacher's time and `student_ms`."""
        size = self.evaluator.compressor.training_batch
        affordable = 1000 * seconds / size / (self.job.baseline.teacher_ms + student_ms)
        return self.evaluator.afforded(epochs * max(len(self.job.train.pool), 400) / size, affordable)

    def _distil(self, chosen: tuple[Compressed, Candidate]) -> None:
        (model, candidate), evaluator = chosen, self.evaluator
        seconds = evaluator.seconds_left - 1.5 * evaluator.candidate_seconds
        student_ms = TrainStudent.passes * constants.STUDENT_STEP_COST * candidate.ms
        if views := self._views(seconds, constants.STUDENT_EPOCHS, student_ms):
            self._add(evaluator.train(model, TrainStudent(TrainStudent.passes * views)))
