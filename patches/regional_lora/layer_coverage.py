"""Detects a layer whose weight is used without a call to the layer, so that its LoRA would have no effect."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from ...layout.errors import LayoutError


@contextmanager
def verify_layer_calls(network: nn.Module, layer_names: Collection[str]) -> Iterator[None]:
    """Raise after the first complete forward pass if a layer was not called, although a module that contains it was.

    A block that another node skips is not called, so its layers are exempt. A caching node may skip any module in a
    later pass, and a gradient pass never completes.
    """
    parent_names = {name: _list_parent_names(name) for name in layer_names}
    called_names: set[str] = set()
    has_started = False

    def start_pass(*_: object) -> None:
        nonlocal has_started
        has_started = True
        called_names.clear()

    def record_call(name: str, *_: object) -> None:
        called_names.add(name)

    def verify_pass(*_: object) -> None:
        hooks.close()
        expected_names = [name for name, parents in parent_names.items() if not parents or parents & called_names]
        _reject_layers([name for name in expected_names if name not in called_names])

    with ExitStack() as hooks:
        for name in set(layer_names).union(*parent_names.values()):
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(record_call, name)))
        hooks.enter_context(network.register_forward_pre_hook(start_pass))
        hooks.enter_context(network.register_forward_hook(verify_pass))
        yield
    if not has_started:  # another node replaced the whole network
        _reject_layers(list(layer_names))


def _list_parent_names(name: str) -> set[str]:
    return {name[:index] for index, character in enumerate(name) if character == "."}


def _reject_layers(layer_names: list[str]) -> None:
    if layer_names:
        raise LayoutError(
            "lora_layers_not_called",
            "Region LoRA cannot be applied to {layer_count} of its layers, such as `{layer_name}`, because `model` ran "
            "without calling them. Remove the node or loader that replaces or fuses these layers, or apply the LoRA to "
            "the full image with ComfyUI's Load LoRA.",
            layer_count=len(layer_names),
            layer_name=layer_names[0],
        )
