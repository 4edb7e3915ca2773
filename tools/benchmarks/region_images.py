"""Measures inserting, moving and deleting an object that has a pattern which the toy models have never seen."""

from .bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from layout_control.layout.evaluation.matching import IN_PLACE
from layout_control.layout.formats.coordinates import Canvas
from layout_control.layout.regions import Box, Layout, build_layout
from layout_control.layout.visualization.overlays import draw_layout
from layout_control.nodes.tensor_conversion import images_to_tensor, tensor_to_image
from PIL import Image, ImageOps
from torch import Tensor

from ..comfyui.in_process import call_node
from ..paths import OUTPUT, TOY_MODELS
from ..toy_models.shapes import MIN_GAP, compute_gap
from .accuracy.cutout_metrics import create_patterned_cutout, get_pixel_box, score_cutout, shows_object
from .accuracy.image_grid import create_image_grid
from .accuracy.metrics import Trial
from .accuracy.model_loading import ModelUnderTest, load_model_under_test
from .accuracy.shape_layouts import COMMON_SETS, Case
from .accuracy.suites import EvaluationSuite, create_suite
from .comfyui_types import Conditioning, Latent

TASKS = ("insert", "move", "delete", "time")
MOVE_SCALES = (1, 1, 0.8, 1.25)

type Scores = dict[str, float]


@dataclass(frozen=True)
class ImageTasks:
    """Runs each task through the pack's nodes, on the last region of `case`, which is the frontmost."""

    model_under_test: ModelUnderTest
    suite: EvaluationSuite
    case: Case
    end_percent: float

    def insert_object(self) -> tuple[Image.Image, Scores]:
        cutout = create_patterned_cutout(self.case)
        latent = self._sample_latent(self._insert_cutout(self._encode_layout(), cutout))
        image = tensor_to_image(self._decode_latent(latent)[0])
        scores = score_cutout(image, cutout, self.case.layout, self._round_trip_image)
        pixels, class_names = np.asarray(image), [region.phrase for region in self.case.layout]
        matches = Trial(self.case, class_names, pixels, self.suite.detect_objects(pixels), 0).evaluation.matches
        if len(matches) > 1:
            scores["others in place"] = fmean(match.outcome == IN_PLACE for match in matches[:-1])
        return image, scores

    def move_object(self, original: Image.Image) -> tuple[Image.Image, Scores]:
        *others, region = self.case.layout
        after = build_layout([*others, replace(region, shape=_sample_target_box(self.case))])
        image, scores = self._edit_image(original, after)
        cutout = original.crop(get_pixel_box(region, original.size))
        cutout.putalpha(create_patterned_cutout(self.case).getchannel("A").resize(cutout.size))
        return draw_layout(image, after), score_cutout(image, cutout, after, self._round_trip_image) | scores

    def delete_object(self, original: Image.Image) -> tuple[Image.Image, Scores]:
        return self._edit_image(original, self.case.layout[:-1], self.case.prompt)

    def time_insertion(self) -> Scores:
        """Time the sampler without and with Region Image, in the order A B B A, which cancels a linear drift."""
        positive, cutout = self._encode_layout(), create_patterned_cutout(self.case)

        def generate_latent(has_image: bool) -> Latent:
            return self._sample_latent(self._insert_cutout(positive, cutout) if has_image else positive)

        first, second, third, fourth = (
            _measure_seconds(partial(generate_latent, has_image)) for has_image in (False, True, True, False)
        )
        blank_image = torch.zeros(1, *self.case.size, 3)
        vae_seconds = _measure_seconds(partial(self._encode_image, blank_image))
        return {"time ratio": (second + third - 2 * vae_seconds) / (first + fourth)}

    def _edit_image(self, original: Image.Image, after: Layout, text: str = "") -> tuple[Image.Image, Scores]:
        """The second half of the edit template, without its adapter."""
        before, source = self.case.layout, images_to_tensor([original])
        size = {"width": self.case.width, "height": self.case.height}
        mask, text = call_node("LayoutControlEditMask", before=before, after=after, text=text or self._prompt, **size)
        positive = self._attach_image(self._encode_layout(after, text), phrase="", image=source, source_layout=before)
        latent = call_node("SetLatentNoiseMask", samples=self._encode_image(source), mask=mask)
        edited = self._decode_latent(self._sample_latent(positive, latent, seed_offset=1))
        result = call_node("ImageCompositeMasked", destination=source, source=edited, mask=mask)
        image = tensor_to_image(result[0])
        return image, {
            "old box empty": not shows_object(image, before[-1], after),
            "rest identical": torch.equal(result[mask == 0], source[mask == 0]),
        }

    @property
    def _prompt(self) -> str:
        return self.case.prompt if self.model_under_test.is_unet else self.case.background_prompt

    def _encode_layout(self, layout: Layout | None = None, text: str | None = None) -> Conditioning:
        layout, text = self.case.layout if layout is None else layout, text or self._prompt
        return call_node("LayoutControlTextEncode", clip=self.model_under_test.clip, layout=layout, text=text)[0]

    def _insert_cutout(self, conditioning: Conditioning, cutout: Image.Image) -> Conditioning:
        image = images_to_tensor([ImageOps.expand(cutout, 1)])  # An opaque square would give a notice.
        return self._attach_image(conditioning, phrase=self.case.layout[-1].phrase, image=image)

    def _attach_image(self, conditioning: Conditioning, **inputs: Any) -> Conditioning:
        return call_node(
            "LayoutControlRegionImage",
            conditioning=conditioning,
            vae=self.model_under_test.vae,
            width=self.case.width,
            height=self.case.height,
            end_percent=self.end_percent,
            **inputs,
        )

    def _sample_latent(self, positive: Conditioning, latent: Latent | None = None, seed_offset: int = 0) -> Latent:
        sampling = self.model_under_test.sampling
        return call_node(
            "KSampler",
            model=call_node("LayoutControlApply", model=self.model_under_test.model),
            positive=positive,
            negative=call_node("CLIPTextEncode", clip=self.model_under_test.clip, text=""),
            latent_image=latent or call_node("EmptyLatentImage", width=self.case.width, height=self.case.height),
            seed=self.case.seed + seed_offset,
            steps=sampling.steps,
            cfg=sampling.cfg,
            sampler_name=sampling.sampler,
            scheduler=sampling.scheduler,
        )

    def _encode_image(self, image: Tensor) -> Latent:
        return call_node("VAEEncode", vae=self.model_under_test.vae, pixels=image)

    def _decode_latent(self, latent: Latent) -> Tensor:
        return call_node("VAEDecode", vae=self.model_under_test.vae, samples=latent)

    def _round_trip_image(self, image: Image.Image) -> Image.Image:
        return tensor_to_image(self._decode_latent(self._encode_image(images_to_tensor([image])))[0])


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _sample_target_box(case: Case) -> Box:
    """Return the last region's box, moved and possibly resized: clear of every box, or else the least overlapping."""
    rng = random.Random(case.seed)
    boxes = [get_pixel_box(region, (case.width, case.height)) for region in case.layout]
    old_left, old_top, old_right, old_bottom = boxes[-1]
    candidates = []
    for scale in rng.choices(MOVE_SCALES, k=1000):
        width, height = round(scale * (old_right - old_left)), round(scale * (old_bottom - old_top))
        left, top = rng.randint(0, case.width - width), rng.randint(0, case.height - height)
        candidates.append((left, top, left + width, top + height))
    target = max(candidates, key=lambda candidate: min(MIN_GAP, *(compute_gap(candidate, box) for box in boxes)))
    return Canvas(case.width, case.height).normalize_box(target)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench images", description=__doc__)
    parser.add_argument("--model", choices=list(TOY_MODELS), default="unet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=50, help="number of layouts, alternately easy and hard")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS[:-1], help="default: all but time")
    parser.add_argument("--end-percent", type=float, default=1.0, help="Region Image's end_percent")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    model_under_test = load_model_under_test(TOY_MODELS[args.model])
    suite = create_suite(
        model_under_test,
        set_names=COMMON_SETS,
        seed=args.seed,
        count=args.count,
        layouts_path=None,
        use_coco_classes=False,
    )
    # Region Image fills every region with its phrase, so the object's phrase must be unique.
    cases = [
        case
        for pair in zip(*suite.cases_by_set.values(), strict=True)
        for case in pair
        if all(region.phrase != case.layout[-1].phrase for region in case.layout[:-1])
    ][: args.count]
    scores: dict[str, list[Scores]] = {task: [] for task in args.tasks}
    images: dict[str, list[Image.Image]] = {task: [] for task in args.tasks if task != "time"}
    for case in cases:
        tasks = ImageTasks(model_under_test, suite, case, args.end_percent)
        inserted = original, _ = tasks.insert_object()
        for task in args.tasks:
            if task == "time":
                scores[task].append(tasks.time_insertion())
                continue
            edit = tasks.move_object if task == "move" else tasks.delete_object
            image, task_scores = inserted if task == "insert" else edit(original)
            scores[task].append(task_scores)
            images[task].append(image if task == "move" else draw_layout(image, case.layout))
    print(
        f"Model: the toy {args.model}, not a real one. Layouts: {len(cases)}\n{'':28}{'mean':>8}{'median':>8}{'max':>8}"
    )
    for task, rows in scores.items():
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [float(row[name]) for row in rows if name in row]
            print(f"{task:8}{name:20}{fmean(values):8.3f}{median(values):8.3f}{max(values):8.3f}")
    if images:
        OUTPUT.mkdir(exist_ok=True)
        grid_path = OUTPUT / f"images_{args.model}.png"
        create_image_grid(images).save(grid_path)
        print(f"Image grid: {grid_path}")


if __name__ == "__main__":
    main()
