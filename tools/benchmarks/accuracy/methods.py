"""The methods that the accuracy benchmark compares, one per table row, and the models that each supports."""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal, NamedTuple

from layout_control.patches.boxdiff.config import Constraints

from ..errors import UsageError
from .baselines import BASELINES, get_installed_baselines
from .model_loading import ModelUnderTest
from .pipelines import Pipeline, PrepareFn

type Availability = Literal["default", "optional", "unsupported"]
"""An optional method runs only if `--rows` names it."""


class Method(NamedTuple):
    description: str
    prepare: PrepareFn
    on_unet: Availability = "default"
    on_dit: Availability = "unsupported"
    needs_adapter: bool = False


def _create_layout_apply_method(on_unet: Availability, on_dit: Availability = "optional", **node_inputs: Any) -> Method:
    settings = [f"`{name}` {str(value).lower()}" for name, value in node_inputs.items()]
    prepare = partial(Pipeline.prepare_layout_apply, **node_inputs)
    return Method(", ".join(["Layout Apply", *settings]), prepare, on_unet, on_dit)


def _create_boxdiff_method(method: str, availability: Availability = "default") -> Method:
    return Method(f"BoxDiff's `{method}`", partial(Pipeline.prepare_boxdiff, method=method), availability, availability)


def _create_ablation_method(constraints: Constraints) -> Method:
    prepare = partial(Pipeline.prepare_ablation, constraints=constraints)
    return Method("BoxDiff's `paper`, with a part of its loss disabled", prepare, "optional", "optional")


ROWS = {
    "plain": Method(
        "KSampler, with the objects named in its prompt and no layout", Pipeline.prepare_unpatched, on_dit="default"
    ),
    "set mask": Method(
        "ComfyUI's Conditioning (Set Mask), with a prompt for each region and one for the background",
        Pipeline.prepare_core_conditioning,
        on_dit="default",
    ),
    "set area": Method(
        "ComfyUI's Conditioning (Set Area), with a prompt for each region and one for the background",
        partial(Pipeline.prepare_core_conditioning, use_areas=True),
        on_unet="optional",
    ),
    **{
        row: Method(baseline.title, partial(Pipeline.prepare_baseline, baseline=baseline))
        for row, baseline in BASELINES.items()
    },
    "apply": _create_layout_apply_method(on_unet="default", on_dit="default"),
    # On a transformer, the mask of InvokeAI.
    "masks only": _create_layout_apply_method(on_unet="optional", on_dit="default", placement=0),
    # The mask of 3DIS-FLUX.
    "keep apart 0.2": _create_layout_apply_method(on_unet="optional", keep_apart=0.2),
    "all apart 0.2": _create_layout_apply_method(on_unet="unsupported", keep_apart=0.2, background_apart=True),
    # The mask of Regional-Prompting-FLUX.
    "all apart 0.4": _create_layout_apply_method(on_unet="unsupported", keep_apart=0.4, background_apart=True),
    "fast": _create_boxdiff_method("fast", "optional"),
    "paper": _create_boxdiff_method("paper"),
    "strict": _create_boxdiff_method("strict"),
    "adapter": Method("LayoutDiffuse Apply", Pipeline.prepare_layoutdiffuse, needs_adapter=True),
    "adapter+strict": Method(
        "LayoutDiffuse Apply and BoxDiff's `strict`",
        partial(Pipeline.prepare_layoutdiffuse, boxdiff_method="strict"),
        on_unet="optional",
        needs_adapter=True,
    ),
    "inner only": _create_ablation_method(Constraints(outer=False, corner=False)),
    "inner and outer": _create_ablation_method(Constraints(corner=False)),
    "no top-k": _create_ablation_method(Constraints(top_k=False)),
    "no corner sampling": _create_ablation_method(Constraints(corner_sampling=False)),
}


def select_rows(requested_rows: Collection[str], model_under_test: ModelUnderTest, has_adapter: bool) -> list[str]:
    """Validate and return `requested_rows`. If it is empty, return the default rows that can run."""
    is_unet = model_under_test.is_unet
    availability = {row: method.on_unet if is_unet else method.on_dit for row, method in ROWS.items()}
    missing_options = {row: "--rivals" for row in BASELINES if row not in get_installed_baselines()}
    if not has_adapter:
        missing_options |= {row: "--adapter" for row, method in ROWS.items() if method.needs_adapter}
    for row in requested_rows:
        if availability[row] == "unsupported":
            supported_rows = ", ".join(repr(name) for name in ROWS if availability[name] != "unsupported")
            architecture = "a UNet" if is_unet else "a transformer"
            raise UsageError(f"--rows {row!r} is not supported on {architecture}. Choose from {supported_rows}.")
        if row in missing_options:
            raise UsageError(f"--rows {row!r} requires {missing_options[row]}. Add that option, or remove the row.")
    return list(requested_rows) or [
        row for row in ROWS if availability[row] == "default" and row not in missing_options
    ]
