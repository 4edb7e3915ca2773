"""Adds wrappers to a run that has already started."""

from collections.abc import Callable
from typing import Any

from .wrappers import Options, add_wrapper


def insert_wrapper(model_options: Options, wrapper_type: str, key: str, wrapper: Callable[..., Any]) -> None:
    """Change `model_options` in place. It is the guider's copy for this run, which a hook cannot replace."""
    options = model_options["transformer_options"]
    model_options["transformer_options"] = add_wrapper(options, wrapper_type, key, wrapper)
