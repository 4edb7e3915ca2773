"""Measures whether the detailer gives each crop its own region's LoRA and no other object, on a toy model."""

from .bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import folder_paths
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.region_crops import DEFAULT_PADDING
from layout_control.layout.regions import Layout
from layout_control.nodes.tensor_conversion import images_to_tensor, tensor_to_image
from PIL import Image
from scipy import ndimage
from torch import Tensor

from ..comfyui.in_process import call_node, load_checkpoint
from ..paths import OUTPUT, TOY_MODELS, get_toy_lora_path
from ..toy_models.detection import MIN_COMPONENT_AREA
from ..toy_models.flux import renderer as flux_renderer
from ..toy_models.flux import scenes as flux_scenes
from ..toy_models.lora.textures import TEXTURES, measure_textures
from ..toy_models.shapes import COLORS, SceneObject, render_silhouette
from ..toy_models.unet import scenes as unet_scenes
from .accuracy.flux_layouts import scene_to_case
from .accuracy.image_grid import create_image_grid
from .accuracy.shape_layouts import Case
from .comfyui_types import Latent
from .regional_lora import CANVAS, MAX_LEAKED_STRENGTH, OBJECT_KINDS, is_confined

ROWS = ("crop's layout", "core's loader", "full layout")
"""The detailer; the same with each crop's LoRA chosen manually for Load LoRA; and with the full image's layout."""
MIN_COLOR_SIMILARITY = 0.95
"""The cosine between a pixel's RGB and an object's, above which the colors are equal. A texture only darkens."""
MIN_PIXEL_CHANGE = 0.2
MIN_KEPT_FRACTION = 0.9
"""Of an object's interior, which must keep its color."""
EDGE_WIDTH = 8
"""In pixels: one latent position, by which an object's edge may move."""


class Source(NamedTuple):
    case: Case
    image: Tensor
    objects: tuple[SceneObject, ...]


class Outcome(NamedTuple):
    has_own_lora: bool
    """In every crop, the region's texture is stronger than the other one, which is below `MAX_LEAKED_STRENGTH`."""
    is_full_strength: bool
    """The criterion of the Region LoRA benchmark, which also has a minimum for the region's texture."""
    has_same_objects: bool
    target_strength: float
    leaked_strength: float


def generate_sources(model_name: str, seed: int, count: int) -> Iterator[Source]:
    """Yield rendered scenes of two plain objects, with a prompt that names both. Region `i` gets `TEXTURES[i]`."""
    rng = random.Random(f"detail {seed}")
    for _ in range(count):
        colors, boxes = rng.sample(list(COLORS), 2), unet_scenes.sample_disjoint_boxes(rng, CANVAS, 2)
        objects = tuple(SceneObject(rng.choice(OBJECT_KINDS), *pair) for pair in zip(colors, boxes, strict=True))
        scene = replace(flux_scenes.sample_scene(rng, CANVAS, 1), objects=objects)
        case = scene_to_case(scene, rng.getrandbits(32))
        if model_name == "flux":
            image = Image.fromarray(flux_renderer.render_scene(scene))
        else:
            plain_scene = unet_scenes.Scene(CANVAS, "white", objects)
            case = replace(case, prompt=unet_scenes.create_caption(plain_scene))
            image = unet_scenes.render_scene(plain_scene)
        yield Source(case, images_to_tensor([image]), objects)


@dataclass(frozen=True)
class Detailer:
    model: ModelPatcher
    clip: CLIP
    vae: VAE
    lora_names: list[str]
    options: argparse.Namespace

    def run_trial(self, row: str, source: Source) -> tuple[Outcome, Image.Image]:
        full_layout = replace(source.case.layout, caption=source.case.prompt)
        crops, masks, layouts, placements = call_node(
            "LayoutControlCropRegions", layout=[full_layout], image=[source.image], padding=[self.options.padding]
        )
        first_pass_model = self._apply_region_loras(full_layout)
        reworked, target = [], []
        leaked: list[float] = []
        for index, (crop, mask, layout) in enumerate(zip(crops, masks, layouts, strict=True)):
            sampled_layout = full_layout if row == "full layout" else layout
            if row == "core's loader":
                model = call_node("LoraLoaderModelOnly", model=self.model, lora_name=self.lora_names[index])
            else:
                model = first_pass_model
            latent = self._sample_crop(model, crop, mask, sampled_layout, source.case.seed)
            reworked.append(call_node("VAEDecode", vae=self.vae, samples=latent))
            (sample,) = latent["samples"]
            strengths = measure_textures(sample, torch.from_numpy(rasterize_shape(layout[0].shape, *sample.shape[1:])))
            target.append(strengths.pop(TEXTURES[index]))
            leaked.extend(strengths.values())
        (result,) = call_node("LayoutControlPasteRegions", image=[source.image], crops=reworked, placements=placements)
        outcome = Outcome(
            has_own_lora=bool(np.greater(target, leaked).all()) and max(leaked) < MAX_LEAKED_STRENGTH,
            is_full_strength=is_confined(target, leaked),
            has_same_objects=has_same_objects(result, source),
            target_strength=fmean(target),
            leaked_strength=fmean(leaked),
        )
        return outcome, tensor_to_image(result[0])

    def _apply_region_loras(self, layout: Layout) -> ModelPatcher:
        model = self.model
        for region, name in zip(layout, self.lora_names, strict=True):
            model = call_node(
                "LayoutControlRegionLoRA", model=model, lora_name=name, layout=layout, phrase=region.phrase
            )
        return model

    def _sample_crop(self, model: ModelPatcher, crop: Tensor, mask: Tensor, layout: Layout, seed: int) -> Latent:
        latent = call_node("VAEEncode", vae=self.vae, pixels=crop)
        return call_node(
            "KSampler",
            model=call_node("LayoutControlApply", model=model),
            positive=call_node("LayoutControlTextEncode", clip=self.clip, layout=layout, text="")[0],
            negative=call_node("CLIPTextEncode", clip=self.clip, text=""),
            latent_image=call_node("SetLatentNoiseMask", samples=latent, mask=mask),
            seed=seed,
            steps=self.options.steps,
            denoise=self.options.denoise,
            cfg=3.0,
            sampler_name="euler",
            scheduler="simple",
        )


def has_same_objects(result: Tensor, source: Source) -> bool:
    """Return whether each object kept its color, and no patch of an object's color appeared elsewhere.

    The shape detectors reject textured objects, so this compares the direction of each pixel's RGB vector.
    """
    palette = torch.tensor(list(COLORS.values()), dtype=torch.float32)
    similarities, color_indices = torch.cosine_similarity(result[0, ..., None, :], palette, dim=-1).max(-1)
    is_colored = (similarities > MIN_COLOR_SIMILARITY).numpy()
    is_new = is_colored & ((result - source.image)[0].abs().amax(-1) > MIN_PIXEL_CHANGE).numpy()
    for item in source.objects:
        has_color = is_colored & (color_indices == list(COLORS).index(item.color)).numpy()
        silhouette = np.asarray(render_silhouette(item, CANVAS))
        if has_color[ndimage.binary_erosion(silhouette, iterations=EDGE_WIDTH)].mean() < MIN_KEPT_FRACTION:
            return False
        is_new &= ~(has_color & ndimage.binary_dilation(silhouette, iterations=EDGE_WIDTH))
    return bool(ndimage.binary_opening(is_new, np.ones((3, 3))).sum() < MIN_COMPONENT_AREA)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench detail", description=__doc__)
    parser.add_argument("--model", choices=list(TOY_MODELS), default="unet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=50, help="number of images per row")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--denoise", type=float, default=0.6)
    parser.add_argument("--padding", type=float, default=DEFAULT_PADDING)
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    logging.disable(logging.WARNING)
    lora_paths = [get_toy_lora_path(args.model, texture) for texture in TEXTURES]
    folder_paths.add_model_folder_path("loras", str(lora_paths[0].parent))
    detailer = Detailer(*load_checkpoint(TOY_MODELS[args.model]), [path.name for path in lora_paths], args)
    sources = list(generate_sources(args.model, args.seed, args.count))
    images_by_row = {"source": [tensor_to_image(source.image[0]) for source in sources]}
    print(f"Model: the toy {args.model}, not a real one")
    print(f"{'':16}{'own LoRA':>14}{'full strength':>14}{'same objects':>14}{'target':>14}{'leaked':>14}")
    for row in args.rows:
        trials = [detailer.run_trial(row, source) for source in sources]
        means = np.mean([outcome for outcome, _ in trials], axis=0)
        print(f"{row:16}" + "".join(f"{mean:14.2f}" for mean in means), flush=True)
        images_by_row[row] = [image for _, image in trials]
    OUTPUT.mkdir(exist_ok=True)
    grid_path = OUTPUT / f"detail_{args.model}.png"
    create_image_grid(images_by_row).save(grid_path)
    print(f"Image grid: {grid_path}")


if __name__ == "__main__":
    main()
