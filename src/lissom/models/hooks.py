"""Watching what passes through a model's linear layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from lissom.errors import ModelError, some

Watcher = Callable[[str, Tensor, Tensor], None]  # name, input, output


@contextmanager
def watching(layers: Mapping[str, nn.Module], watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` each time one of `layers` runs. A layer that never does is an error."""
    silent = set(layers)

    def hook_for(name: str) -> Callable[[nn.Module, tuple[Tensor, ...], Tensor], None]:
        def hook(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            silent.discard(name)
            watcher(name, inputs[0], output)

        return hook

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(hook_for(name)))
        yield
    if silent:
        raise ModelError(f"the model never ran {some(sorted(silent))}, so they cannot be observed")
