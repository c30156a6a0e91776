"""Tries a model with no anatomy on smaller photos. The smallest also serve as first stages of a cascade."""

from collections.abc import Iterator
from itertools import pairwise

from lissom.compress.compressor import Compressed
from lissom.compress.resizing import Resize, takes_size
from lissom.data.images import ImagePreprocessing
from lissom.data.tensors import TensorPreprocessing
from lissom.models.model import Model
from lissom.runtime.graph import in_float
from lissom.search import constants
from lissom.search.state import Strategy

Size = tuple[int, int]
_LEAST_SIDE = 24


def _photo_shape(model: Model) -> tuple[int, ...]:
    """(C, H, W), or nothing if the model's input is not a photo."""
    takes = model.preprocessing
    if isinstance(takes, ImagePreprocessing):
        return takes.channels, *takes.size
    is_photo = isinstance(takes, TensorPreprocessing) and takes.dtype == "float32" and len(takes.shape) == 3
    return takes.shape if isinstance(takes, TensorPreprocessing) and is_photo else ()


def _scaled(image: tuple[int, ...], share: float) -> Size:
    """Convolutional networks halve their maps five times, and sides that halve evenly lose the least."""
    step = 16 if min(image) >= 128 else 4
    high, wide = (min(side, max(step, round(share * side / step) * step)) for side in image)
    return high, wide


class Resizing(Strategy):
    levers = ("resolution",)

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        shape = _photo_shape(model)
        if not model.anatomy and shape and min(shape[1:]) >= _LEAST_SIDE:
            size = _scaled(shape[1:], constants.RESIZES[0])
            if takes_size(model.module, shape[0], size, model.signature.shape):
                return {}
        return {"resolution": "a model that takes photos of another size"}

    def propose(self) -> None:
        channels, high, wide = _photo_shape(self.job.original)
        self._image, ratios = (high, wide), dict[float, float]()
        view = self._best_view()
        tried: set[Size] = {self._image}

        def attempt(share: float) -> None:
            size, outputs = _scaled(self._image, share), tuple(self.job.search.outputs.shape[1:])
            if (
                size not in tried
                and self.evaluator.candidates_left > 1
                and takes_size(self.job.module, channels, size, outputs)
            ):
                tried.add(size)
                candidate = self.state.add(self.state.original, self._step(share, view))
                ratios[share] = self.state.constraint_ratio(candidate)

        for share in constants.RESIZES:
            attempt(share)
        # Half-way between the sizes on either side of the budget's edge.
        ratios[1] = min(
            self.state.constraint_ratio(one) for one in self.state.candidates if not one.model.is_cut
        )
        shares = sorted(ratios)
        for smaller, larger in pairwise(shares):
            if (ratios[smaller] <= 1) != (ratios[larger] <= 1):
                attempt((smaller + larger) / 2)

    def _step(self, share: float, view: float) -> Resize:
        size = _scaled(self._image, share)
        high, wide = (max(own, round(view * side)) for own, side in zip(size, self._image, strict=True))
        return Resize(self._image, (high, wide), size)

    def _best_view(self) -> float:
        """A crop keeps things nearer the size that the model was trained at, and loses the border."""
        evaluator, share = self.evaluator, constants.RESIZES[1]
        affordable = 1000 * 0.1 * evaluator.seconds_left / self.job.baseline.upstream_ms
        sample = self.job.search.sample(max(16, int(affordable)), self.job.seed)
        with evaluator.traced("Choosing how much of a photo to keep") as measured:
            for view in constants.VIEWS:
                model = evaluator.apply(self.state.original, self._step(share, view))
                measured[f"divergence at {view}"] = evaluator.divergence(model, sample)
        return min(
            constants.VIEWS,
            key=lambda view: measured[f"divergence at {view}"] * constants.CROP_WEIGHT ** (view < 1),
        )

    def ablation(self, final: Compressed) -> Iterator[tuple[str, Compressed]]:
        if final.is_cut:
            yield "Resolution", Compressed(in_float(final.module), final.steps[:1])
