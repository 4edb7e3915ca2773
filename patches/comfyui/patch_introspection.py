"""Lists what a `ModelPatcher` changes in its model, in plain values that do not depend on the device."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.weight_adapter import BypassInjectionManager, WeightAdapterBase
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor

type Scalar = int | float | str


class WeightPatch(NamedTuple):
    strength: float
    model_strength: float
    """The factor of the weight that the patch is applied to. It is 1 except in a model merge."""
    values: list[Tensor | Scalar]
    """Such as a LoRA's matrices and alpha, or a merged model's weight and its own patches."""


def list_weight_patches(patcher: ModelPatcher) -> dict[str, list[WeightPatch]]:
    """Return the LoRAs and merges that have an effect, by weight key. LoRAs in bypass mode are included."""
    patches_by_key = defaultdict(list)
    for key, strength, data, model_strength in _iter_raw_patches(patcher):
        if strength != 0 or model_strength != 1:
            patches_by_key[key].append(WeightPatch(float(strength), float(model_strength), list(_iter_values(data))))
    return patches_by_key


def list_forward_patches(patcher: ModelPatcher) -> dict[str, list[list[Scalar]]]:
    """Return the parameters of each function that is patched into the forward pass, such as FreeU's, by patch type."""
    options = patcher.model_options["transformer_options"]
    parameters = {name: list(map(_list_parameters, patches)) for name, patches in options.get("patches", {}).items()}
    for name, patches_by_block in options.get("patches_replace", {}).items():
        parameters[name] = [[str(block), *_list_parameters(patch)] for block, patch in patches_by_block.items()]
    return parameters


def is_compiled(patcher: ModelPatcher) -> bool:
    """Core's node adds a wrapper. Other packs replace the network or its blocks with what `torch.compile` returns."""
    has_wrapper = bool(patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY))
    return has_wrapper or any(hasattr(patch, "_orig_mod") for patch in patcher.object_patches.values())


def _iter_raw_patches(patcher: ModelPatcher) -> Iterator[tuple[str, float, object, float]]:
    """Yield each patch's weight key, strength, data and model strength."""
    for key, patches in patcher.patches.items():
        for strength, data, model_strength, *_ in patches:
            yield key, strength, data, model_strength
    # ComfyUI keeps a bypass LoRA only in the closure of its injection.
    for injections in patcher.injections.values():
        for value in (value for injection in injections for value in _list_captured_values(injection.inject)):
            if isinstance(value, BypassInjectionManager):
                for module_key, (adapter, strength) in value.adapters.items():
                    yield f"{module_key}.weight", strength, adapter, 1.0


def _iter_values(data: object) -> Iterator[Tensor | Scalar]:
    if isinstance(data, WeightAdapterBase):
        yield from _iter_values((data.name, data.weights))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _iter_values(item)
    elif isinstance(data, Tensor | int | float | str):
        yield data


def _list_parameters(patch: object) -> list[Scalar]:
    """Return the numbers and strings that a patch holds. Tensors, lists and per-device entries may be run state."""
    values = _list_captured_values(patch)
    tables = [value for value in values if isinstance(value, dict)]
    values += [item for table in tables for item in table.items() if isinstance(item[0], int | str)]
    parameters = _iter_values([value for value in values if not isinstance(value, list)])
    return [value for value in parameters if not isinstance(value, Tensor)]


def _list_captured_values(function: object) -> list[object]:
    """Return the values in a function's closure, or the attributes of a callable object."""
    values = list(getattr(function, "__dict__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable was never assigned.
            values.append(cell.cell_contents)
    return values
