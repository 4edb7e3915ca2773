"""Prepares a diffusion transformer's blocks, and other nodes' patches on them, for a gradient pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...comfyui.autograd import StopForward, run_with_checkpointing
from ...comfyui.monkeypatches import wrap_module_calls
from ...comfyui.wrappers import Options
from .backbone import DiTBackbone


@contextmanager
def make_blocks_differentiable(backbone: DiTBackbone, options: Options, use_checkpointing: bool) -> Iterator[None]:
    """Enclose a forward pass and its backward pass.

    This wraps every module of the blocks' classes, which includes Z-Image's refiners and the blocks of a ControlNet.
    """
    patches = _list_patches(options)

    def run_block(call_block: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if use_checkpointing:
            # A patch may change the block's input before the block runs again.
            args, kwargs = _copy_arguments(args, kwargs, lambda tensor: tensor.requires_grad)
        # The model changes `block_index` in its options, which Qwen-Image 2.1's attention reads from a closure.
        restore_state = _save_state(patches, [value for value in (*args, *kwargs.values()) if type(value) is dict])

        def run_on_copies() -> Any:
            restore_state()
            # Some blocks add to their input in place.
            block_args, block_kwargs = _copy_arguments(args, kwargs, lambda _: True)
            try:
                return call_block(block, *block_args, **block_kwargs)
            except StopForward:  # PyTorch cannot recompute a function that raises.
                return None

        output = run_with_checkpointing(run_on_copies) if use_checkpointing else run_on_copies()
        if output is None:
            raise StopForward
        return output

    restore_initial_state = _save_state(patches)
    try:
        with wrap_module_calls(_find_block_types(backbone, patches), run_block):
            yield
    finally:
        # Flux KV Cache and Z-Image's ControlNet would otherwise start the next pass with this partial one's tensors.
        restore_initial_state()


def _list_patches(options: Options) -> list[Any]:
    patches = [patch for entries in options.get("patches", {}).values() for patch in entries]
    return patches + [patch for entries in options.get("patches_replace", {}).values() for patch in entries.values()]


def _find_block_types(backbone: DiTBackbone, patches: Sequence[Any]) -> set[type]:
    """Return the classes of the model's blocks and of its model patches' blocks, without their subclasses."""
    networks = [patcher.model for patch in patches if hasattr(patch, "models") for patcher in patch.models()]
    block_lists = [child for network in networks for child in network.children() if isinstance(child, nn.ModuleList)]
    blocks = [*backbone.blocks, *(block for block_list in block_lists for block in block_list)]
    types = {type(block) for block in blocks if list(block.children())}
    return {block_type for block_type in types if types.isdisjoint(block_type.__mro__[1:])}


def _save_state(patches: Sequence[Any], dictionaries: Sequence[dict[str, Any]] = ()) -> Callable[[], None]:
    """Return a function that restores `dictionaries`, each patch's attributes, and those that are dictionaries."""
    namespaces = [getattr(patch, "__dict__", {}) for patch in patches]
    tables = namespaces + [value for namespace in namespaces for value in namespace.values() if type(value) is dict]
    snapshots = [(table, dict(table)) for table in (*tables, *dictionaries)]

    def restore_state() -> None:
        for table, snapshot in snapshots:
            table.clear()
            table.update(snapshot)

    return restore_state


def _copy_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], should_clone: Callable[[Tensor], bool]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def copy_value(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) and should_clone(value) else value

    return tuple(map(copy_value, args)), {name: copy_value(value) for name, value in kwargs.items()}
