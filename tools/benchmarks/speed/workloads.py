"""The rows of the speed and GPU benchmarks. Each is one sampling run through the pack's nodes."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import folder_paths
from comfy.model_patcher import ModelPatcher
from layout_control.layout.regions import Layout
from layout_control.patches.boxdiff.apply import METHODS
from layout_control.patches.regional_attention import grouped_attention
from safetensors.torch import save_file

from ...comfyui.in_process import call_node
from ...random_weights.dit import ARCHITECTURES
from ...random_weights.lora import create_lora
from ...random_weights.unet import add_regional_prompts, create_adapter, create_conditioning, create_noise
from ..accuracy.baselines import BASELINES, Baseline, MaskedPrompt
from ..comfyui_types import Conditioning, Latent
from ..profiling import Workload
from ..seeded_inputs import create_box_layout
from .timing import REFERENCE_ROW

type SampleFn = Callable[[ModelPatcher, Conditioning], Latent]
"""Takes the model and the positive prompt."""

LORA_ROWS = ("loras", "hook loras")
UNET_ROWS = (*METHODS, "apply", "set mask", "adapter-5", "adapter-30", *LORA_ROWS)
DIT_ROWS = ("apply", "masks only", "keep apart", "paper", "strict", "dense", "set mask", *LORA_ROWS)
LORA_RANK = 32
LORA_LAYER_PATTERN = re.compile(
    r"attn|attention|\.ffn?\.|mlp|feed_forward|(?<!time_embedder\.)proj_(in|out)|single_blocks.*linear\d"
)
"""Matches the attention and MLP layers of every block."""


def create_unet_workloads(
    model: ModelPatcher, resolution: int, steps: int, region_count: int = 4
) -> dict[str, Workload]:
    """Return the workloads by row name, at CFG 8.

    The BoxDiff rows have three phrases in one prompt, and `adapter-N` has N boxes, whatever `region_count` is.
    """
    sample = _create_sample_fn(resolution, steps, cfg=8.0, negative=create_conditioning(model, "negative"))
    global_prompt = create_conditioning(model, "positive")
    grounded_prompt = create_conditioning(model, "positive", create_box_layout(3))
    regional_prompts = [create_conditioning(model, str(index)) for index in range(region_count)]
    get_adapter = cache(partial(create_adapter, model))

    def sample_layoutdiffuse(box_count: int) -> Latent:
        layout = create_box_layout(box_count)
        return sample(call_node("LayoutDiffuseApply", model=model, adapter=get_adapter(), layout=layout), global_prompt)

    workloads = _create_regional_workloads(model, sample, global_prompt, regional_prompts)
    for method in METHODS:
        workloads[method] = partial(sample, call_node("BoxDiffApply", model=model, method=method), grounded_prompt)
    for box_count in (5, 30):
        workloads[f"adapter-{box_count}"] = partial(sample_layoutdiffuse, box_count)
    return workloads


def create_dit_workloads(
    model: ModelPatcher,
    family: str,
    resolution: int,
    steps: int,
    region_count: int,
    *,
    is_tiny: bool = False,
    frame_count: int = 1,
) -> dict[str, Workload]:
    """Return the workloads by row name, at CFG 1. `is_tiny` is for a model from `build_tiny_dit`.

    `frame_count` is the latent's. On Wan, each latent frame after the first has four video frames.
    """
    architecture = ARCHITECTURES[family]
    context_dim = architecture.context_dims[is_tiny]

    def create_prompt(name: str, token_count: int) -> Conditioning:
        pooled_output = create_noise("pooled", (1, 8 if is_tiny else 2048 if family == "SD3" else 768))
        return [[create_noise(name, (1, token_count, context_dim)), {"pooled_output": pooled_output}]]

    global_prompt = create_prompt("main", architecture.token_counts[0])
    regional_prompts = [create_prompt(str(index), architecture.token_counts[1]) for index in range(region_count)]
    sample = _create_sample_fn(resolution, steps, cfg=1.0, negative=global_prompt, frame_count=frame_count)
    return _create_regional_workloads(model, sample, global_prompt, regional_prompts)


def _create_sample_fn(
    resolution: int, steps: int, cfg: float, negative: Conditioning, frame_count: int = 1
) -> SampleFn:
    latent = call_node("EmptyLatentImage", width=resolution, height=resolution)
    if frame_count > 1:
        latent["samples"] = latent["samples"][:, :, None].repeat(1, 1, frame_count, 1, 1)

    def sample_latent(model: ModelPatcher, positive: Conditioning) -> Latent:
        return call_node(
            "KSampler",
            model=model,
            positive=positive,
            negative=negative,
            latent_image=latent,
            steps=steps,
            cfg=cfg,
            sampler_name="euler",
            scheduler="normal",
        )

    return sample_latent


def _create_regional_workloads(
    model: ModelPatcher, sample: SampleFn, global_prompt: Conditioning, regional_prompts: list[Conditioning]
) -> dict[str, Workload]:
    """Return the rows that UNets and transformers have in common."""
    layout = create_box_layout(len(regional_prompts))
    masks = call_node("LayoutControlPreview", layout=layout)[1]
    masked_entries: Conditioning = []
    for prompt, mask in zip(regional_prompts, masks, strict=True):
        masked_entries += call_node("ConditioningSetMask", conditioning=prompt, mask=mask, set_cond_area="default")
    positive = add_regional_prompts(global_prompt, layout, regional_prompts)

    def create_layout_apply_workload(**node_inputs: float) -> Workload:
        return partial(sample, call_node("LayoutControlApply", model=model, **node_inputs), positive)

    sample_masks_only = create_layout_apply_workload(placement=0)

    def sample_dense_mask() -> object:
        """Use one full attention mask, built once per run, as other packs do."""
        with patch.multiple(grouped_attention, MAX_GROUP_COUNT=0, MAX_MASK_ELEMENTS=2**62):
            return sample_masks_only()

    def sample_baseline(baseline: Baseline) -> Latent:
        background = MaskedPrompt(global_prompt, 1 - masks.amax(0, keepdim=True))
        regions = [MaskedPrompt(prompt, mask[None]) for prompt, mask in zip(regional_prompts, masks, strict=True)]
        return sample(*baseline.apply_nodes(model, background, regions))

    return {
        **{
            method: partial(sample, call_node("BoxDiffApply", model=model, method=method), positive)
            for method in METHODS
        },
        **{row: partial(sample_baseline, baseline) for row, baseline in BASELINES.items()},
        REFERENCE_ROW: partial(sample, model, global_prompt),
        "apply": create_layout_apply_workload(),
        "masks only": sample_masks_only,
        "keep apart": create_layout_apply_workload(keep_apart=0.2),
        "dense": sample_dense_mask,
        "set mask": partial(sample, model, global_prompt + masked_entries),
        "loras": lambda: sample(_apply_regional_loras(model, layout), positive),
        "hook loras": lambda: sample(model, global_prompt + _attach_lora_hooks(model, masked_entries)),
    }


def _ensure_lora_file(model: ModelPatcher, index: int) -> str:
    """Return the file name of the model's seeded LoRA number `index`, and write the file on first use."""
    path = Path(folder_paths.get_folder_paths("loras")[0], f"{model.model_size()} {index}.safetensors")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        weights = create_lora(model, str(index), LORA_LAYER_PATTERN.search, rank=LORA_RANK)
        save_file({key: weight.cpu() for key, weight in weights.items()}, path)
    return path.name


def _apply_regional_loras(model: ModelPatcher, layout: Layout) -> ModelPatcher:
    patched = call_node("LayoutControlApply", model=model)
    for index, region in enumerate(layout):
        lora_name = _ensure_lora_file(model, index)
        patched = call_node(
            "LayoutControlRegionLoRA", model=patched, layout=layout, phrase=region.phrase, lora_name=lora_name
        )
    return patched


def _attach_lora_hooks(model: ModelPatcher, entries: Conditioning) -> Conditioning:
    """Return a copy of `entries` in which each has a different LoRA as a ComfyUI hook."""
    hooked_entries = []
    for index, (embedding, options) in enumerate(entries):
        hooks = call_node("CreateHookLoraModelOnly", lora_name=_ensure_lora_file(model, index))
        hooked_entries.append([embedding, {**options, "hooks": hooks}])
    return hooked_entries
