"""Measures how often each of two texture LoRAs appears in its region and not in the other, on a toy model."""

from .bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import random
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.regions import Layout
from layout_control.layout.visualization.overlays import draw_layout
from layout_control.nodes.tensor_conversion import tensor_to_image

from ..comfyui.in_process import call_node, load_checkpoint
from ..paths import OUTPUT, TOY_MODELS, get_toy_lora_path
from ..toy_models.flux.scenes import sample_scene
from ..toy_models.lora.textures import TEXTURES, measure_textures
from ..toy_models.shapes import COLORS, SceneObject
from ..toy_models.unet.scenes import Scene, create_caption, sample_disjoint_boxes
from .accuracy.flux_layouts import scene_to_case
from .accuracy.image_grid import create_image_grid
from .accuracy.shape_layouts import Case
from .comfyui_types import Conditioning, Latent

ROWS = ("no LoRA", "region LoRA", "core's loader", "core's hooks")
CANVAS = (256, 256)
OBJECT_KINDS = ("circle", "square")
MIN_OBJECT_SIDE = 80
"""In pixels. Smaller objects, and the other kinds, have too little area to show a texture."""
MIN_TARGET_STRENGTH = 0.5
"""The strength that a region's target texture must exceed, as a fraction of its full strength."""
MAX_LEAKED_STRENGTH = 0.25
"""The strength that the other region's texture must stay below."""


class TextureStrengths(NamedTuple):
    """One value per region, as a fraction of the texture's full strength."""

    target: list[float]
    leaked: list[float]
    """The strength of the texture that belongs to the other region."""


def create_cases(model_name: str, seed: int, count: int) -> list[Case]:
    """Return cases of two disjoint objects. Region `i` is to receive `TEXTURES[i]`."""
    rng = random.Random(f"looks {seed}")
    cases: list[Case] = []
    while len(cases) < count:
        colors = rng.sample(list(COLORS), 2)
        boxes = sample_disjoint_boxes(rng, CANVAS, 2)
        objects = tuple(
            SceneObject(rng.choice(OBJECT_KINDS), color, box) for color, box in zip(colors, boxes, strict=True)
        )
        if any(right - left < MIN_OBJECT_SIDE for left, _, right, _ in boxes):
            continue
        scene = replace(sample_scene(rng, CANVAS, 1), objects=objects)
        case = scene_to_case(scene, rng.getrandbits(32))
        prompt = case.background_prompt if model_name == "flux" else create_caption(Scene(scene.size, "white", objects))
        cases.append(replace(case, prompt=prompt))
    return cases


@dataclass(frozen=True)
class LoRAPipelines:
    """Samples a case for each of `ROWS`. Every row uses Layout Apply, so that only the LoRA loading differs."""

    model_name: str
    """A key of `TOY_MODELS`."""
    model: ModelPatcher
    clip: CLIP

    def sample_latent(self, row: str, case: Case) -> Latent:
        lora_paths = [get_toy_lora_path(self.model_name, texture) for texture in TEXTURES]
        folder_paths.add_model_folder_path("loras", str(lora_paths[0].parent))
        lora_names = [path.name for path in lora_paths]
        isolation_inputs = (
            {"keep_apart": 0.4, "background_apart": True, "placement": 0} if self.model_name == "flux" else {}
        )
        model = call_node("LayoutControlApply", model=self.model, **isolation_inputs)
        positive = call_node("LayoutControlTextEncode", clip=self.clip, layout=case.layout, text=case.prompt)[0]
        negative = call_node("CLIPTextEncode", clip=self.clip, text="")
        if row == "region LoRA":
            for region, name in zip(case.layout, lora_names, strict=True):
                model = call_node(
                    "LayoutControlRegionLoRA", model=model, lora_name=name, layout=case.layout, phrase=region.phrase
                )
        elif row == "core's loader":
            for name in lora_names:
                model = call_node("LoraLoaderModelOnly", model=model, lora_name=name)
        elif row == "core's hooks":
            positive, negative = _attach_lora_hooks([positive, negative], case.layout, lora_names)
        return call_node(
            "KSampler",
            model=model,
            positive=positive,
            negative=negative,
            latent_image=call_node("EmptyLatentImage", width=case.width, height=case.height),
            seed=case.seed,
            cfg=3.0,
            sampler_name="euler",
            scheduler="simple",
        )


def _attach_lora_hooks(prompts: list[Conditioning], layout: Layout, lora_names: list[str]) -> list[Conditioning]:
    """Return each prompt as one masked, hooked entry per region, with the unhooked prompt for the background."""
    hooked_prompts: list[Conditioning] = [[] for _ in prompts]
    for region, name in zip(layout, lora_names, strict=True):
        hooks = call_node("CreateHookLoraModelOnly", lora_name=name)
        mask = call_node("LayoutControlRegionMask", layout=layout, phrase=region.phrase)
        for entries, prompt in zip(hooked_prompts, prompts, strict=True):
            entries.extend(
                call_node("ConditioningSetProperties", cond_NEW=prompt, mask=mask, hooks=hooks, set_cond_area="default")
            )
    return [
        call_node("ConditioningSetDefaultCombine", cond=entries, cond_DEFAULT=prompt)
        for entries, prompt in zip(hooked_prompts, prompts, strict=True)
    ]


def measure_texture_strengths(latent: Latent, case: Case) -> TextureStrengths:
    (sample,) = latent["samples"]
    _, height, width = sample.shape
    result = TextureStrengths(target=[], leaked=[])
    for region, target_texture, other_texture in zip(case.layout, TEXTURES, reversed(TEXTURES), strict=True):
        strengths = measure_textures(sample, torch.from_numpy(rasterize_shape(region.shape, height, width)))
        result.target.append(strengths[target_texture])
        result.leaked.append(strengths[other_texture])
    return result


def is_confined(target_strengths: list[float], leaked_strengths: list[float]) -> bool:
    """Return whether every region shows its target texture and not the other one."""
    return min(target_strengths) > MIN_TARGET_STRENGTH and max(leaked_strengths) < MAX_LEAKED_STRENGTH


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench looks", description=__doc__)
    parser.add_argument("--model", choices=list(TOY_MODELS), default="unet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=50, help="number of images per row")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    model, clip, vae = load_checkpoint(TOY_MODELS[args.model])
    pipelines = LoRAPipelines(args.model, model, clip)
    cases = create_cases(args.model, args.seed, args.count)
    images_by_row = {}
    print(f"Model: the toy {args.model}, not a real one\n{'':16}{'confined':>10}{'target':>8}{'leaked':>8}")
    for row in args.rows:
        latents = [pipelines.sample_latent(row, case) for case in cases]
        results = [measure_texture_strengths(latent, case) for latent, case in zip(latents, cases, strict=True)]
        confined_fraction = fmean(is_confined(result.target, result.leaked) for result in results)
        mean_target = fmean(strength for result in results for strength in result.target)
        mean_leaked = fmean(strength for result in results for strength in result.leaked)
        print(f"{row:16}{confined_fraction:10.2f}{mean_target:8.2f}{mean_leaked:8.2f}", flush=True)
        # Lazy, so that only the images that fit in the grid are decoded.
        images_by_row[row] = (
            draw_layout(tensor_to_image(call_node("VAEDecode", vae=vae, samples=latent)[0]), case.layout)
            for latent, case in zip(latents, cases, strict=True)
        )
    OUTPUT.mkdir(exist_ok=True)
    grid_path = OUTPUT / f"looks_{args.model}.png"
    create_image_grid(images_by_row).save(grid_path)
    print(f"Image grid: {grid_path}")


if __name__ == "__main__":
    main()
