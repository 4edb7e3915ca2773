"""Layout Check, with each detector's output format, and with a real detector on real photographs."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
import torch
from comfy.ldm.rt_detr.rtdetr_v4 import COCO_CLASSES
from comfy_execution.graph_utils import ExecutionBlocker
from helpers.messages import raises_layout_error
from layout_control.layout.evaluation.matching import (
    ANY_EXTRA,
    IN_PLACE,
    KEEP_BEST,
    KEEP_BEST_PASSING,
    NO_EXTRA,
    Detection,
    EvaluationConfig,
    RasterCache,
    match_detections,
)
from layout_control.layout.evaluation.report import COLORS, format_report, generate_warnings, list_findings
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.geometry.size import Size
from layout_control.layout.prompt.class_matching import matches_class
from layout_control.layout.regions import Box, Mask, Region, Scribble, Stroke, build_layout
from layout_control.nodes.tensor_conversion import tensor_to_image
from PIL import ImageColor

from tools.benchmarks.accuracy.detr import Detr
from tools.comfyui.in_process import call_node
from tools.paths import OUTPUT
from tools.toy_models.custom_node.shape_detector import SmallShapeFinder
from tools.toy_models.unet.scenes import render_scene, sample_scene

IMAGE_SIZE = Size(height=100, width=200)
LEFT_BOX, RIGHT_BOX = Box(0.1, 0.2, 0.4, 0.8), Box(0.6, 0.2, 0.9, 0.8)
LAYOUT = build_layout([Region("a brown puppy", LEFT_BOX, 0.8, "a pug", 1), Region("cat", RIGHT_BOX)])
# The boxes of LAYOUT, in pixels of IMAGE_SIZE.
DOG_CORNERS, CAT_CORNERS = [20, 20, 80, 80], [120, 20, 180, 80]
DOG, CAT = ("dog", DOG_CORNERS), ("cat", CAT_CORNERS)
OUTPUT_NAMES = ("images", "layouts", "scores", "report", "verdicts", "captions", "names")


def create_core_boxes(*detections):
    """Return one image's detections in ComfyUI's BOUNDING_BOX format. Each argument is a label and its corners."""
    return [
        {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "label": label, "score": 0.9}
        for label, (x0, y0, x1, y1) in detections
    ]


def create_segment(label, corners, mask=None):
    """Return a segment of Impact Pack's SEGS. By default its mask fills its box, as a box detector's does."""
    x0, y0, x1, y1 = corners
    cropped_mask = np.ones((y1 - y0, x1 - x0)) if mask is None else mask
    return SimpleNamespace(label=label, bbox=np.array(corners), crop_region=corners, cropped_mask=cropped_mask)


def create_indexed_images(count):
    """Return a batch in which every pixel of an image is its index / 255."""
    return torch.arange(count).view(-1, 1, 1, 1).expand(-1, *IMAGE_SIZE, 3) / 255


def run_check(boxes, layout=LAYOUT, images=None, **overrides):
    inputs = {
        "layout": layout,
        "images": create_indexed_images(1) if images is None else images,
        "boxes": boxes,
        "keep": "all that pass",
        "min_iou": 0.5,
        "extra_things": EvaluationConfig().extra_policy,
        **overrides,
    }
    return run_check_on_lists(**{name: [value] for name, value in inputs.items()})


def run_check_on_lists(**inputs):
    return SimpleNamespace(**dict(zip(OUTPUT_NAMES, call_node("LayoutControlCheck", **inputs), strict=True)))


def get_kept_indices(outputs):
    return [round(255 * image.max().item()) for image in outputs.images if not isinstance(image, ExecutionBlocker)]


DETECTOR_OUTPUTS = {
    "RT-DETR": [create_core_boxes(CAT, DOG)],
    "SAM 3": [[{key: value for key, value in box.items() if key != "label"} for box in create_core_boxes(CAT, DOG)]],
    "Florence-2 grounding": [{"bboxes": [CAT_CORNERS, DOG_CORNERS], "labels": ["a cat", "a brown puppy"]}],
    "Florence-2 unlabeled": [[CAT_CORNERS, DOG_CORNERS]],
    "Impact": (tuple(IMAGE_SIZE), [create_segment(*CAT), create_segment(*DOG)]),
}
BATCH_BOXES = [
    create_core_boxes(DOG),
    create_core_boxes(("dog", [20, 20, 80, 65]), CAT, ("bench", [0, 0, 9, 9])),
    create_core_boxes(("dog", [50, 20, 110, 80]), CAT, ("cat", [-80, -5, 15, 15])),
    create_core_boxes(DOG, ("cat", [120, 20, 180, 74])),
]


@pytest.mark.parametrize("detector", DETECTOR_OUTPUTS)
def test_check_parses_detector_output(detector):
    outputs = run_check(DETECTOR_OUTPUTS[detector])
    assert outputs.scores == [pytest.approx(1)]
    assert outputs.layouts == [LAYOUT]
    assert ("no labels" in outputs.report) == (detector in ("SAM 3", "Florence-2 unlabeled"))


def test_check_outputs_scores_report_overlays_and_fitted_layouts():
    outputs = run_check(BATCH_BOXES, images=create_indexed_images(4))
    assert outputs.scores == pytest.approx([1 / 2, 1.75 / 2, (1 / 3 + 1) / 3, 1.9 / 2])
    assert get_kept_indices(outputs) == [1, 3]
    assert outputs.layouts[0].regions == (Region("a brown puppy", Box(0.1, 0.2, 0.4, 0.65), 0.8, "a pug", 1), LAYOUT[1])
    assert outputs.report.splitlines() == [
        "2 of 4 images pass. 6 of 8 objects are in place. Mean score 0.69.",
        "Image 1 fails: 0.50",
        "  Region 2 ('cat') is missing",
        "Image 2 passes: 0.88, kept",
        "  Also detected: 'bench'",
        "Image 3 fails: 0.44",
        "  Region 1 ('a brown puppy') is misplaced: IoU 0.33, under 0.5",
        "  Extra: 'cat'",
        "Image 4 passes: 0.95, kept",
    ]
    first, _, third, _ = (np.asarray(tensor_to_image(image[0]))[-IMAGE_SIZE.height :] for image in outputs.verdicts)
    outline_pixels = {"in place": first[79, 50], "missing": first[79, 150], "misplaced": third[79, 100]}
    for outcome, pixel in outline_pixels.items():
        assert tuple(pixel) == ImageColor.getrgb(COLORS[outcome]), outcome


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"keep": KEEP_BEST}, [3]),
        ({"keep": KEEP_BEST, "min_iou": 0.95}, [3]),
        ({"keep": KEEP_BEST_PASSING, "min_iou": 0.95}, []),
        ({"extra_things": ANY_EXTRA}, [3]),
        ({"extra_things": ANY_EXTRA, "skip": "a bench"}, [3]),
        ({"extra_things": NO_EXTRA, "min_iou": 0.3}, [1, 2, 3]),
        ({"skip": "Cat"}, [0, 1, 3]),
    ],
    ids=str,
)
def test_check_selects_images_by_policy(inputs, expected):
    assert get_kept_indices(run_check(BATCH_BOXES, images=create_indexed_images(4), **inputs)) == expected


def test_fitted_layout_disables_missing_regions_and_keeps_skipped_ones():
    sky = Region("the sky", Box(0, 0, 1, 0.2))
    layout = build_layout([*LAYOUT, sky, Region("kite", LEFT_BOX, 0)], "a park")
    (fitted_layout,) = run_check([create_core_boxes(DOG)], layout, keep=KEEP_BEST, skip="sky").layouts
    assert [region.strength for region in fitted_layout] == [0.8, 0, 1, 0]
    assert (fitted_layout[2], fitted_layout.caption) == (sky, "a park")


def test_skipped_region_takes_one_detection_and_leaves_others_extra():
    boxes = [create_core_boxes(CAT, ("dog", CAT_CORNERS)), create_core_boxes(CAT, DOG, DOG)]
    outputs = run_check(boxes, images=create_indexed_images(2), extra_things=ANY_EXTRA, skip="Brown_puppy")
    (fitted_layout,) = outputs.layouts
    assert get_kept_indices(outputs) == [0]
    assert fitted_layout[0] == replace(LAYOUT[0], shape=RIGHT_BOX)


@pytest.mark.parametrize("batch_size", [2, 1])
def test_check_selects_best_image_and_caption_per_layout(batch_size):
    boxes = [BATCH_BOXES[index] for index in (1, 3, 0, 0, 0, 1)]
    outputs = run_check_on_lists(
        layout=[LAYOUT, LAYOUT[1:], LAYOUT[:1]],
        images=create_indexed_images(6).split(batch_size),
        boxes=[list(batch) for batch in itertools.batched(boxes, batch_size)],
        keep=[KEEP_BEST_PASSING],
        min_iou=[0.5],
        extra_things=[NO_EXTRA],
        caption=["a", "b", "c"],
    )
    assert get_kept_indices(outputs) == [1, 4]
    assert outputs.captions == ["a", "c"]


def test_check_rejects_detection_count_mismatch():
    with raises_layout_error("detection_count_mismatch", result_count=1, image_count=4):
        run_check(DETECTOR_OUTPUTS["Impact"], images=create_indexed_images(4))


def test_check_uses_mask_iou_only_if_detection_has_mask():
    triangle = np.tri(60, dtype=bool)
    bitmap = np.zeros(IMAGE_SIZE, bool)
    bitmap[20:80, 20:80] = triangle
    layout = build_layout([Region("roof", Mask.from_bitmap(bitmap))])

    def check_segment(mask):
        return run_check((tuple(IMAGE_SIZE), [create_segment("roof", DOG_CORNERS, mask)]), layout)

    assert check_segment(triangle).layouts == [layout]
    assert check_segment(triangle.T).scores == [pytest.approx(60 / 3600)]
    assert check_segment(None).scores == [pytest.approx(1)]


def test_check_dilates_thin_scribble():
    scribble = Scribble((Stroke(((0.1, 0.5), (0.9, 0.5)), 0.005),))
    assert rasterize_shape(scribble, *IMAGE_SIZE).any(1).sum() < 3
    outputs = run_check([create_core_boxes(("snake", [15, 44, 185, 57]))], build_layout([Region("snake", scribble)]))
    assert get_kept_indices(outputs) == [0]


def test_matches_class_accepts_synonyms_and_separates_coco_classes():
    for pair in (("a woman", "person"), ("dog", "a dog on grass"), ("circle", "red circle"), ("two Sofas", "couch")):
        assert matches_class(*pair), pair
    for pair in (
        ("a small teddy bear", "bear"),
        ("a dog on a bench", "bench"),
        ("red circle", "blue circle"),
        ("man", "woman"),
    ):
        assert not matches_class(*pair), pair
    assert [pair for pair in itertools.combinations(COCO_CLASSES, 2) if matches_class(*pair)] == []


def test_match_detections_is_one_to_one_and_optimal_against_brute_force():
    rng = random.Random(0)

    def sample_box():
        x, y = rng.uniform(0, 0.3), rng.uniform(0, 0.3)
        return Box(x, y, x + rng.uniform(0.3, 0.6), y + rng.uniform(0.3, 0.6))

    def compute_iou(a, b):
        intersection = max(min(a.x1, b.x1) - max(a.x0, b.x0), 0) * max(min(a.y1, b.y1) - max(a.y0, b.y0), 0)
        return intersection / (a.width * a.height + b.width * b.height - intersection)

    def is_in_place(region, detection):
        if detection is None:
            return False
        return detection.label == region.phrase and compute_iou(region.shape, detection.box) >= 0.5

    for _ in range(200):
        layout = build_layout(Region(rng.choice(["dog", "dog", "cat"]), sample_box()) for _ in range(rng.randint(0, 3)))
        detections = [Detection(rng.choice(["dog", "dog", "cat"]), sample_box()) for _ in range(rng.randint(0, 4))]
        result = match_detections(layout, detections, RasterCache(Size(100, 100)), EvaluationConfig())
        assignments = itertools.permutations(detections + [None] * len(layout), len(layout))
        max_in_place_count = max(sum(map(is_in_place, layout, assignment)) for assignment in assignments)

        matches = [match for match in result.matches if match.detection]
        assert sum(match.outcome == IN_PLACE for match in matches) == max_in_place_count
        returned_detections = [match.detection for match in matches] + result.extras + result.ignored_detections
        assert sorted(returned_detections, key=str) == sorted(detections, key=str)
        for match in matches:
            assert match.iou == pytest.approx(compute_iou(match.region.shape, match.detection.box))


def test_toy_detector_node_passes_check_on_training_scenes():
    rng = random.Random(0)
    for _ in range(15):
        scene = sample_scene(rng, (256, 256), 3)
        ((boxes,),) = SmallShapeFinder().detect_shapes(torch.from_numpy(np.array(render_scene(scene)))[None] / 255)
        layout = build_layout(
            Region(scene_object.phrase, Box(*(coordinate / 256 for coordinate in scene_object.box)))
            for scene_object in scene.objects
        )
        outputs = run_check([boxes], layout, torch.zeros(1, 256, 256, 3), min_iou=0.9, extra_things=ANY_EXTRA)
        assert get_kept_indices(outputs) == [0]


@pytest.mark.slow
@pytest.mark.network
def test_check_selects_matching_photograph_with_detr():
    """In the mirrored photograph, the woman is on the opposite side from her region."""
    detr, astronaut = Detr(), skimage.data.astronaut()
    photographs = [skimage.data.chelsea(), astronaut[:, ::-1].copy(), astronaut]
    boxes = [
        create_core_boxes(*((detection.phrase, detection.box) for detection in detr(pixels).detections))
        for pixels in photographs
    ]
    outputs = run_check_on_lists(
        layout=[build_layout([Region("a smiling woman", Box(0.05, 0.05, 0.65, 1))])],
        images=[torch.from_numpy(pixels)[None] / 255 for pixels in photographs],
        boxes=[[image_boxes] for image_boxes in boxes],
        keep=[KEEP_BEST_PASSING],
        min_iou=[0.5],
        extra_things=[EvaluationConfig().extra_policy],
    )
    (OUTPUT / "screenshots").mkdir(parents=True, exist_ok=True)
    for index, annotated_image in enumerate(outputs.verdicts):
        tensor_to_image(annotated_image[0]).save(OUTPUT / "screenshots" / f"verdict_{index}.png")

    cat_score, mirrored_score, original_score = outputs.scores
    assert cat_score == 0 and 0.2 < mirrored_score < 0.5 and original_score > 0.8
    assert "is missing\n  Also detected: 'cat'" in outputs.report and "is misplaced" in outputs.report
    (kept_image,) = outputs.images
    assert torch.equal(kept_image[0], torch.from_numpy(astronaut) / 255)
    ((woman,),) = outputs.layouts
    assert woman.phrase == "a smiling woman"
    assert woman.shape.corners == pytest.approx((0.04, 0.03, 0.71, 1), abs=0.03)


def evaluate_batch(*detections_by_image, skipped_phrases=()):
    """Return the results and their configuration."""
    config = EvaluationConfig(skipped_phrases=skipped_phrases)
    cache = RasterCache(IMAGE_SIZE)
    return [match_detections(LAYOUT, detections, cache, config) for detections in detections_by_image], config


@pytest.mark.parametrize(
    ("phrase", "label", "expected_code"),
    [
        ("green traingle", "green triangle", "phrase_resembles_label"),
        ("a tall girafe", "giraffe", "phrase_resembles_label"),
        ("Tedy Bear", "teddy bear", "phrase_resembles_label"),
        ("mouse", "horse", "phrases_never_detected"),
        ("car", "cat", "phrases_never_detected"),
        ("sky", "dog", "phrases_never_detected"),
    ],
)
def test_report_distinguishes_misspelled_phrase_from_unsupported_class(phrase, label, expected_code):
    layout, config = build_layout([Region(phrase, LEFT_BOX)]), EvaluationConfig()
    result = match_detections(layout, [Detection(label, LEFT_BOX)], RasterCache(IMAGE_SIZE), config)
    assert [warning.code for warning in generate_warnings([result], config)] == [expected_code]


def test_report_warns_of_undetected_phrase_and_of_unchecked_layout():
    dog, cat = Detection("dog", LEFT_BOX), Detection("cat", RIGHT_BOX)
    results, config = evaluate_batch([dog], [])
    (warning,) = generate_warnings(results, config)
    assert (warning.code, warning.fields) == ("phrases_never_detected", {"phrases": "'cat'"})
    assert format_report(results, [], config).splitlines()[1] == str(warning)
    assert not list(generate_warnings(*evaluate_batch([dog], [cat])))
    (warning,) = generate_warnings(*evaluate_batch([dog], skipped_phrases=["cat"]))
    assert (warning.code, warning.fields) == ("skipped_regions_unverified", {"phrases": "'cat'"})
    (warning,) = generate_warnings(*evaluate_batch([dog, cat], skipped_phrases=["cat", "a brown puppy"]))
    assert warning.code == "no_region_checked"
    assert str(warning) in run_check([create_core_boxes()], skip="cat\na brown puppy").report


def test_report_warns_of_skip_phrase_that_no_layout_has():
    config = EvaluationConfig(skipped_phrases=["a cat", "puppy"])
    detections = [Detection("dog", LEFT_BOX), Detection("cat", RIGHT_BOX)]
    results = [match_detections(layout, detections, RasterCache(IMAGE_SIZE), config) for layout in (LAYOUT[:1], LAYOUT)]
    (warning,) = generate_warnings(results, config)
    assert (warning.code, warning.fields) == ("skip_phrases_unmatched", {"phrases": "'puppy'"})


def test_list_findings_omits_totals_and_headings():
    results, config = evaluate_batch([Detection("dog", LEFT_BOX), Detection("dog", RIGHT_BOX)])
    (warning,) = generate_warnings(results, config)
    assert list_findings(results, config) == [str(warning), "Region 2 ('cat') is missing", "Extra: 'dog'"]
