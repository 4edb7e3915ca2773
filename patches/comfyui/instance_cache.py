"""A method cache that is freed with its instance. `functools.cache` would keep the instance and its model alive."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

import comfy.model_prefetch

CACHE_ATTRIBUTE = "_method_cache"
_is_compiler_paused = ContextVar("is_compiler_paused", default=False)


def cache_per_instance[Result](method: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize a method whose arguments are positional and hashable."""

    @wraps(method)
    def wrapper(self: object, *args: Hashable) -> Result:
        results: dict[Any, Result] = vars(self).setdefault(CACHE_ATTRIBUTE, {})
        key = method, *args
        if key not in results:
            results[key] = method(self, *args)
        return results[key]

    return wrapper


@contextmanager
def pause_memory_compiler() -> Iterator[None]:
    """Enclose allocations that outlive a block of the model. ComfyUI's memory compiler would reuse their memory.

    ComfyUI's own pause ends with the innermost `with` block, and 0.30 has none.
    """
    pause = (
        nullcontext if _is_compiler_paused.get() else getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)
    )
    token = _is_compiler_paused.set(True)
    try:
        with pause():
            yield
    finally:
        _is_compiler_paused.reset(token)


def cache_device_tensors[Result](method: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize a method that allocates tensors on the device during a forward pass."""
    return cache_per_instance(pause_memory_compiler()(method))


def clear_instance_cache(instance: object) -> None:
    vars(instance).pop(CACHE_ATTRIBUTE, None)
