"""The toy Flux: loading, training, scenes and detector."""

import random
import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import comfy.ldm.flux.model
import comfy.model_base
import huggingface_hub
import numpy as np
import pytest
import torch
from helpers.sampling import ToyModel, create_empty_latent, run_sampler

from tools.benchmarks.accuracy.flux_layouts import scene_to_case
from tools.benchmarks.accuracy.methods import ROWS
from tools.benchmarks.accuracy.model_loading import load_model_under_test
from tools.benchmarks.accuracy.pipelines import Pipeline
from tools.comfyui.in_process import call_node, load_checkpoint
from tools.paths import ROOT, TOY_FLUX, TOY_UNET
from tools.toy_models.custom_node.t5 import PADDED_LENGTH
from tools.toy_models.flux import flow_matching
from tools.toy_models.flux.captions import create_caption, sample_caption
from tools.toy_models.flux.dataset import IMAGE_SIZE_WEIGHTS, IMAGES_PER_CAPTION, LatentDataset
from tools.toy_models.flux.detector import detect_shapes, get_occluding_detection, measure_seam_fraction
from tools.toy_models.flux.flow_matching import LEARNING_RATE, FlowMatchingTrainer
from tools.toy_models.flux.model import build_trainable_flux, create_velocity_function
from tools.toy_models.flux.renderer import render_scene
from tools.toy_models.flux.scenes import BackgroundBand, Scene, sample_scene
from tools.toy_models.flux.text_encoder import CaptionEncoder, tokenize_captions
from tools.toy_models.lora.textures import TEXTURES, encode_textured_latents, measure_textures
from tools.toy_models.shapes import SceneObject, compute_area, compute_intersection_area

CPU = torch.device("cpu")
EMPTY_SCENE = Scene(
    size=(256, 256), sky=BackgroundBand("pink", 0, 15), ground=BackgroundBand("olive", 0, 15), horizon=128, objects=()
)


def sample_scenes(scene_count):
    rng = random.Random(0)
    return [sample_scene(rng, rng.choice(list(IMAGE_SIZE_WEIGHTS)), rng.randint(1, 4)) for _ in range(scene_count)]


def render_objects(*objects):
    return render_scene(replace(EMPTY_SCENE, objects=objects))


def compute_iou(a, b):
    intersection = compute_intersection_area(a, b)
    return intersection / (compute_area(a) + compute_area(b) - intersection)


def reconstruct_pixels(toy_model, pixels):
    """Return `pixels` after a round trip through the autoencoder."""
    latent = call_node("VAEEncode", vae=toy_model.vae, pixels=torch.tensor(pixels)[None] / 255)
    return toy_model.decode_pixels(latent["samples"])[0]


def has_detection(result, scene_object):
    return any(
        detection.phrase == scene_object.phrase and compute_iou(detection.box, scene_object.box) > 0.8
        for detection in result.detections
    )


@pytest.fixture(scope="module")
def untrained_flux(tmp_path_factory):
    """The checkpoint that the training command writes with `--minutes 0`."""
    work_directory = tmp_path_factory.mktemp("flux")
    checkpoint_path = work_directory / "untrained.safetensors"
    options = ["--minutes", "0", "--captions", "8", "--work", work_directory, "--out", checkpoint_path]
    subprocess.run([sys.executable, "-m", "tools.toy_models.flux.train", *options], cwd=ROOT, check=True)
    assert checkpoint_path.stat().st_size < 28e6
    return ToyModel(*load_checkpoint(checkpoint_path))


@pytest.mark.slow
@pytest.mark.network
def test_checkpoint_loads_and_samples_with_core_nodes(untrained_flux):
    assert type(untrained_flux.model.model) is comfy.model_base.Flux
    assert type(untrained_flux.model.model.diffusion_model) is comfy.ldm.flux.model.Flux
    samples = run_sampler(
        untrained_flux.model,
        untrained_flux.encode_text("a red circle"),
        untrained_flux.encode_text(),
        latent_image=create_empty_latent(32, 40),
    )
    assert samples.isfinite().all()
    assert untrained_flux.decode_pixels(samples).shape == (1, 256, 320, 3)


def test_toy_unet_loads_without_download(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail(f"Unexpected download: {args}"))
    assert all(load_checkpoint(TOY_UNET))


@pytest.mark.slow
@pytest.mark.network
def test_caption_encoder_matches_clip_text_encode(untrained_flux):
    rng = random.Random(0)
    captions = ["", *(sample_caption(rng, scene) for scene in sample_scenes(6))]
    for caption, expected in zip(captions, CaptionEncoder(CPU).encode_captions(captions), strict=True):
        ((embeddings, options),) = untrained_flux.encode_text(caption)
        torch.testing.assert_close(embeddings[0], expected, atol=1e-4, rtol=0)
        assert not options["pooled_output"].any()
        assert "attention_mask" not in options


@pytest.mark.slow
@pytest.mark.network
def test_velocity_function_matches_comfyui_forward_pass(untrained_flux):
    torch.manual_seed(0)
    transformer = build_trainable_flux(CPU).diffusion_model
    comfyui_model = untrained_flux.model.model.model_config.get_model({})
    for weight in transformer.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    comfyui_model.diffusion_model.load_state_dict(transformer.state_dict())
    noisy_latents, sigma, context = torch.randn(1, 4, 8, 12), torch.tensor([0.7]), torch.randn(1, 5, 512)
    with torch.no_grad():
        denoised = noisy_latents - sigma * create_velocity_function(transformer)(noisy_latents, sigma, context)
        expected = comfyui_model.apply_model(noisy_latents, sigma, c_crossattn=context)
    torch.testing.assert_close(denoised, expected, atol=1e-4, rtol=0)


def test_trainer_reduces_loss_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(flow_matching, "WARMUP_STEPS", 1)
    torch.manual_seed(0)
    dataset = LatentDataset(torch.full((1, 4, 4, 4), 3.0), torch.zeros(1, 2, 512))
    trainer = FlowMatchingTrainer(build_trainable_flux(CPU), tmp_path / "state.pt")
    losses = [trainer.run_step(dataset, 8, LEARNING_RATE) for _ in range(8)]
    assert losses[-1] < losses[0] / 2

    trainer.run_training(dict.fromkeys(IMAGES_PER_CAPTION, dataset), total_seconds=0.5, batch_size=12, pretrain=True)
    resumed_trainer = FlowMatchingTrainer(build_trainable_flux(CPU), tmp_path / "state.pt")
    assert resumed_trainer.completed_steps == trainer.completed_steps > 8
    assert resumed_trainer.elapsed_seconds >= 0.5
    torch.testing.assert_close(resumed_trainer.ema_model.state_dict(), trainer.ema_model.state_dict())


def test_trainer_rejects_state_file_with_other_components(tmp_path):
    torch.save((1, 1.0, [{}, {}, {}]), tmp_path / "state.pt")
    with pytest.raises(ValueError, match=r"state\.pt"):
        FlowMatchingTrainer(build_trainable_flux(CPU), tmp_path / "state.pt")


def test_sampled_captions_fit_padded_length_and_ten_percent_are_empty():
    rng = random.Random(0)
    longest_scene = replace(
        EMPTY_SCENE, ground=BackgroundBand("beige", 0, 0), objects=(SceneObject("triangle", "cyan", (0, 0, 9, 9)),) * 4
    )
    captions = [sample_caption(rng, scene) for scene in sample_scenes(1000) + [longest_scene] * 1000]
    assert tokenize_captions(captions).shape == (2000, PADDED_LENGTH)
    assert 0.08 < captions.count("") / 2000 < 0.12


def test_caption_counts_duplicates_and_ignores_depth_order():
    square, circle = SceneObject("square", "red", (0, 0, 9, 9)), SceneObject("circle", "blue", (0, 0, 9, 9))
    for objects in ((square, circle, square), (circle, square, square)):
        caption = create_caption(replace(EMPTY_SCENE, objects=objects))
        assert caption == "a blue circle and two red squares, a pink sky and olive ground"


def test_sampled_scenes_overlap_in_about_half_of_cases():
    has_overlap = [
        any(compute_intersection_area(a.box, b.box) for a, b in combinations(scene.objects, 2))
        for scene in sample_scenes(500)
    ]
    assert 0.3 < np.mean(has_overlap) < 0.7


@pytest.mark.slow
def test_detector_recovers_scenes_after_autoencoder_round_trip(toy_model):
    exact_count = 0
    for scene in sample_scenes(30):
        pixels = reconstruct_pixels(toy_model, render_scene(scene))
        result = detect_shapes(pixels)
        assert (result.sky, result.ground, result.has_artifacts) == (scene.sky.color, scene.ground.color, False)
        assert measure_seam_fraction(pixels) == 0
        has_all_objects = all(has_detection(result, scene_object) for scene_object in scene.objects)
        if has_all_objects and len(result.detections) == len(scene.objects) and not result.malformed_count:
            exact_count += 1
    assert exact_count >= 29


@pytest.mark.parametrize("kind", ["circle", "square", "triangle", "cross"])
def test_detector_recovers_full_box_and_depth_of_occluded_shape(toy_model, kind):
    back, front = SceneObject(kind, "red", (30, 60, 150, 180)), SceneObject("square", "blue", (112, 70, 232, 190))
    back_detection, front_detection = detect_shapes(
        reconstruct_pixels(toy_model, render_objects(back, front))
    ).detections
    assert (back_detection.phrase, front_detection.phrase) == (back.phrase, front.phrase)
    assert compute_iou(back_detection.box, back.box) > 0.85
    assert get_occluding_detection(back_detection, front_detection) is front_detection
    assert get_occluding_detection(front_detection, back_detection) is front_detection


def test_detector_counts_merged_shapes_as_malformed(toy_model):
    pixels = render_objects(
        SceneObject("circle", "red", (20, 20, 130, 130)), SceneObject("circle", "red", (90, 90, 200, 200))
    )
    result = detect_shapes(reconstruct_pixels(toy_model, pixels))
    assert (result.detections, result.malformed_count) == ([], 1)


@pytest.mark.parametrize(
    ("scene_changes", "min_seam_fraction"),
    [
        ({"sky": BackgroundBand("navy", 0, 15)}, 0.2),
        ({"horizon": 160}, 0.04),
        ({"ground": BackgroundBand("olive", 24, 15)}, 0.1),
    ],
)
def test_seam_fraction_detects_adjacent_backgrounds(toy_model, scene_changes, min_seam_fraction):
    left, right = render_scene(EMPTY_SCENE), render_scene(replace(EMPTY_SCENE, **scene_changes))
    pixels = np.hstack([left[:, :128], right[:, 128:]])
    assert measure_seam_fraction(reconstruct_pixels(toy_model, pixels)) > min_seam_fraction


def test_seam_fraction_detects_second_horizon(toy_model):
    pixels = np.vstack([render_scene(EMPTY_SCENE)] * 2)
    assert measure_seam_fraction(reconstruct_pixels(toy_model, pixels)) > 0.2


@pytest.mark.slow
@pytest.mark.network
def test_trained_weights_follow_prompt_and_each_method_follows_box():
    model_under_test = load_model_under_test(TOY_FLUX, steps=12)
    square = SceneObject("square", "yellow", (130, 120, 240, 230))
    cases = [scene_to_case(replace(EMPTY_SCENE, objects=(square,)), seed) for seed in range(4)]
    mean_iou_by_method = {}
    for method in ("plain", "apply", "paper", "strict"):
        results = [
            detect_shapes(Pipeline(model_under_test, case).generate_image(ROWS[method].prepare)) for case in cases
        ]
        assert all((result.sky, result.ground) == ("pink", "olive") for result in results)
        boxes = [
            detection.box for result in results for detection in result.detections if detection.phrase == square.phrase
        ]
        assert len(boxes) >= 3
        mean_iou_by_method[method] = np.mean([compute_iou(box, square.box) for box in boxes])
    assert mean_iou_by_method.pop("plain") < 0.5 < min(mean_iou_by_method.values())


@pytest.mark.parametrize("texture", TEXTURES)
def test_texture_strength_is_one_for_applied_texture_and_zero_for_other(texture):
    pixels = render_objects(SceneObject("circle", "blue", (35, 50, 190, 205)))
    (latent,) = encode_textured_latents(torch.tensor(pixels).movedim(-1, 0)[None] / 127.5 - 1, texture)
    expected = {name: float(name == texture) for name in TEXTURES}
    assert measure_textures(latent, torch.ones(32, 32, dtype=torch.bool)) == pytest.approx(expected, abs=0.05)
