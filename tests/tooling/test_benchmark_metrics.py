"""The accuracy benchmark's shape detectors and metrics."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.sampling import create_empty_latent
from PIL import Image, ImageDraw
from scipy.stats import binomtest

from tools.benchmarks.accuracy.metrics import Trial, compute_metrics, estimate_proportion
from tools.benchmarks.accuracy.shape_layouts import generate_shape_cases
from tools.comfyui.in_process import call_node
from tools.toy_models.detection import Detection, DetectionResult
from tools.toy_models.flux.detector import detect_shapes as detect_flux_shapes
from tools.toy_models.shapes import COLORS, SceneObject
from tools.toy_models.unet.detector import detect_shapes
from tools.toy_models.unet.scenes import BACKGROUNDS, Scene, create_caption, render_scene, sample_scene

CIRCLE_VERTEX_COUNT = 360
parametrize_detectors = pytest.mark.parametrize("detect", [detect_shapes, detect_flux_shapes], ids=["unet", "flux"])


def get_sorted_phrases(objects):
    return sorted(item.phrase for item in objects)


def run_vae_round_trip(toy_model, images):
    """Return the reconstructions of PIL images as a uint8 array of shape (batch, height, width, 3)."""
    pixels = torch.from_numpy(np.stack(images)) / 255
    return toy_model.decode_pixels(call_node("VAEEncode", vae=toy_model.vae, pixels=pixels)["samples"])


def render_polygon(toy_model, vertex_count, color, radius=50, rotation=0):
    """Return a regular polygon as the toy VAE reconstructs it."""
    image = Image.new("RGB", (256, 256), BACKGROUNDS["grey"])
    ImageDraw.Draw(image).regular_polygon((123, 130, radius), vertex_count, rotation, color)
    return run_vae_round_trip(toy_model, [image])[0]


def test_detector_is_exact_on_training_scenes():
    rng = random.Random(0)
    for _ in range(150):
        scene = sample_scene(rng, rng.choice([(256, 256), (384, 256)]), rng.randint(1, 4))
        result = detect_shapes(np.asarray(render_scene(scene)))
        expected = sorted((scene_object.phrase, scene_object.box) for scene_object in scene.objects)
        assert sorted((detection.phrase, detection.box) for detection in result.detections) == expected
        assert not result.malformed_count and not result.has_artifacts


def test_detector_finds_shapes_after_vae_round_trip(toy_model):
    rng = random.Random(1)
    scenes = [sample_scene(rng, (256, 256), 3) for _ in range(30)]
    reconstructions = run_vae_round_trip(toy_model, [render_scene(scene) for scene in scenes])
    for scene, pixels in zip(scenes, reconstructions, strict=True):
        assert get_sorted_phrases(detect_shapes(pixels).detections) == get_sorted_phrases(scene.objects)


def test_detector_reports_malformed_objects_and_artifacts():
    overlapping = (SceneObject("circle", "red", (20, 20, 120, 120)), SceneObject("square", "red", (100, 100, 170, 170)))
    pixels = np.array(render_scene(Scene((256, 256), "white", overlapping)))
    assert detect_shapes(pixels) == DetectionResult([], 1, False)
    pixels[200:] = (120, 70, 20)
    assert detect_shapes(pixels).has_artifacts


@parametrize_detectors
def test_detector_distinguishes_polygons_from_circles(toy_model, detect):
    for radius, rotation in ((28, 0), (45, 25), (70, 50)):
        circle = render_polygon(toy_model, CIRCLE_VERTEX_COUNT, COLORS["red"], radius)
        assert get_sorted_phrases(detect(circle).detections) == ["red circle"]
        for vertex_count in (5, 6):
            result = detect(render_polygon(toy_model, vertex_count, COLORS["red"], radius, rotation))
            assert (result.detections, result.malformed_count) == ([], 1)


@parametrize_detectors
@pytest.mark.parametrize("color", ["brown", "saddlebrown", "darkred", "orange", "deeppink", "teal"])
def test_detector_rejects_colors_outside_palette(toy_model, detect, color):
    assert detect(render_polygon(toy_model, CIRCLE_VERTEX_COUNT, color)).detections == []


def test_metrics_score_exact_extra_missing_and_blank_detections():
    (case,) = generate_shape_cases("hard", seed=0, count=1)
    phrases = [region.phrase for region in case.layout]
    scale = np.array([case.width, case.height, case.width, case.height])
    exact = [
        Detection(phrase, tuple(box.corners * scale), 1.0) for phrase, box in zip(phrases, case.boxes, strict=True)
    ]

    def score_detections(detections):
        """Return the metrics "in place", "clean", "exact", "IoU" and "AP"."""
        trial = Trial(case, phrases, np.zeros((1, 1, 3), np.uint8), DetectionResult(detections, 0, False))
        metrics = compute_metrics([trial])
        return [*(metrics[name].value for name in ("in place", "clean", "exact")), metrics["IoU"], metrics["AP"]]

    assert score_detections(exact) == pytest.approx([1, 1, 1, 1, 1])
    fraction = 1 - 1 / len(phrases)
    mislabeled = [replace(exact[0], phrase="extra"), *exact[1:]]
    assert score_detections(mislabeled)[:4] == pytest.approx([fraction, 0, 0, fraction])
    assert score_detections(exact[1:])[:4] == pytest.approx([fraction, 1, 0, fraction])
    assert score_detections([]) == [0, 0, 0, 0, 0], "A blank image must not count as clean."


def test_confidence_interval_width_depends_on_layout_count():
    margin = 1.96 * (0.8 * 0.2 / 400) ** 0.5
    expected = pytest.approx((0.8, 0.8 - margin, 0.8 + margin), abs=0.004)
    assert estimate_proportion([1] * 320 + [0] * 80, [1] * 400) == expected
    # Four perfectly correlated objects per layout give the same interval as one.
    assert estimate_proportion([4] * 320 + [0] * 80, [4] * 400) == expected
    assert estimate_proportion([2] * 20, [2] * 20) == pytest.approx((1, *binomtest(20, 20).proportion_ci()))
    assert estimate_proportion([1, 1], [3, 3]) == pytest.approx((1 / 3, 0.053, 0.895), abs=0.001)
    assert estimate_proportion([0] * 20, [2] * 20) == pytest.approx((0, *binomtest(0, 20).proportion_ci()))


@pytest.mark.slow
def test_toy_unet_generates_clean_scenes_without_guidance(toy_model):
    rng = random.Random(2)
    scenes = [sample_scene(rng, (256, 256), 1 + index % 2) for index in range(40)]
    positive = [[torch.cat([toy_model.encode_text(create_caption(scene))[0][0] for scene in scenes]), {}]]
    samples = toy_model.sample_latent(positive=positive, steps=10, latent_image=create_empty_latent(batch=len(scenes)))
    results = [detect_shapes(pixels) for pixels in toy_model.decode_pixels(samples)]
    clean_flags = [
        get_sorted_phrases(result.detections) == get_sorted_phrases(scene.objects)
        and not (result.malformed_count or result.has_artifacts)
        for scene, result in zip(scenes, results, strict=True)
    ]
    assert np.mean(clean_flags) >= 0.7
