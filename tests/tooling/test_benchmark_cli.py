"""The accuracy benchmark's command: its options, its report and its DETR detector."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from layout_control.layout.errors import LayoutError
from layout_control.layout.evaluation.report import COLORS
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Box, Region
from layout_control.patches.models.registry import FAMILIES
from PIL import Image, ImageColor
from safetensors.torch import load_file, save_file

from tools.benchmarks.accuracy import pipelines
from tools.benchmarks.accuracy.__main__ import main
from tools.benchmarks.accuracy.coco_layouts import SCENE_TEMPLATES, load_cases
from tools.benchmarks.accuracy.image_cache import create_fingerprint
from tools.benchmarks.accuracy.image_grid import LABEL_WIDTH, TILE_SIDE, draw_outcomes
from tools.benchmarks.accuracy.methods import select_rows
from tools.benchmarks.accuracy.metrics import Trial
from tools.benchmarks.accuracy.model_loading import DIT_DEFAULTS, SamplingConfig, load_model_under_test
from tools.benchmarks.accuracy.shape_layouts import Case
from tools.benchmarks.errors import UsageError
from tools.paths import ROOT, TOY_FLUX, TOY_UNET
from tools.toy_models.shapes import SceneObject
from tools.toy_models.unet.detector import detect_shapes
from tools.toy_models.unet.scenes import Scene, render_scene

DIFFUSION_MODEL_PREFIX = "model.diffusion_model."


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch, capsys):
    def run_main(*arguments, exit_code=0):
        """Return the JSON results of the `easy` set, and the text of report.md."""
        monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--json", "--sets", "easy", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        assert raised.value.code == exit_code
        return json.loads(capsys.readouterr().out.splitlines()[-1])["easy"], (tmp_path / "report.md").read_text()

    return run_main


@pytest.fixture(scope="module")
def detr():
    from tools.benchmarks.accuracy.detr import Detr  # Deferred, because importing it takes seconds.

    return Detr()


@pytest.mark.slow
def test_report_is_complete_without_directories_and_run_resumes(run_benchmark, tmp_path, monkeypatch):
    arguments = ("--count", 3, "--rows", "plain", "adapter")
    results, report = run_benchmark(*arguments)
    assert results["plain"]["in place"][0] < 0.5
    assert results["adapter"]["in place"][0] == 1
    for expected in ("| adapter | 100% (29 to 100) |", "(easy.jpg)", "| adapter | LayoutDiffuse Apply |"):
        assert expected in report
    assert "not a real one" in report and "ComfyUI 0." in report
    for unexpected in ("not finished", str(ROOT), str(tmp_path)):
        assert unexpected not in report
    with Image.open(tmp_path / "easy.jpg") as grid:
        assert grid.size == (LABEL_WIDTH + 3 * TILE_SIDE, 2 * TILE_SIDE)

    # From here on, generating any image raises, so only cached images give results.
    monkeypatch.setattr(pipelines, "call_node", lambda *_, **__: 1 / 0)
    assert run_benchmark(*arguments, "--resume")[0] == results
    results, report = run_benchmark(*arguments, "--resume", "--steps", 19, exit_code=1)
    assert results == {}
    assert "`adapter` failed:\n\n    ZeroDivisionError" in report


def test_fingerprint_format_matches_existing_output_directories():
    case = Case((), (Box(0, 0, 0.5, 1),), "a dog's toy", Size(height=256, width=384), 7, "in a meadow")
    assert create_fingerprint([Path("models/a.safetensors")], SamplingConfig(cfg=3), case) == (
        "['a.safetensors'] Recipe(size=1024, steps=20, cfg=3, sampler='euler', scheduler='simple') "
        'Case(layout=(), boxes=(Box(x0=0, y0=0, x1=0.5, y1=1),), prompt="a dog\'s toy", size=(384, 256), seed=7, '
        "setting='in a meadow')"
    )


def test_image_grid_outlines_regions_in_outcome_colors():
    left_edges = (8, 96, 184)
    phrases = ["red square", "blue square", "green square"]
    boxes = tuple(Box(left / 256, 0.5, (left + 64) / 256, 0.75) for left in left_edges)
    case = Case(tuple(map(Region, phrases, boxes)), boxes, "", Size(256, 256), 0)
    objects = (SceneObject("square", "red", (8, 128, 72, 192)), SceneObject("square", "blue", (96, 16, 160, 80)))
    pixels = np.asarray(render_scene(Scene((256, 256), "white", objects)))
    image = draw_outcomes(Trial(case, phrases, pixels, detect_shapes(pixels)))
    expected_colors = [ImageColor.getrgb(COLORS[outcome]) for outcome in ("in place", "misplaced", "missing")]
    assert [image.getpixel((left + 32, 191)) for left in left_edges] == expected_colors


@pytest.mark.slow
@pytest.mark.network
def test_detr_detects_objects_in_photographs(detr, tmp_path):
    (tmp_path / "layouts.json").write_text('[{"objects": {"a woman": [20, 10, 365, 512]}}]')
    (case,) = load_cases(tmp_path / "layouts.json", seed=0, count=5, resolution=512)
    astronaut, cat = skimage.data.astronaut(), skimage.data.chelsea()
    assert Trial(case, [detr.get_class_name("a woman")], astronaut, detr(astronaut)).ious > 0.5
    cat_trial = Trial(case, ["person"], cat, detr(cat))
    assert cat_trial.ious == 0
    assert "cat" in [detection.phrase for detection in cat_trial.detections]
    assert all(detr.get_class_name(name) == name for template in SCENE_TEMPLATES for name in template.aspect_ratios)
    with pytest.raises(LayoutError) as raised:
        detr.get_class_name("dragon")
    assert raised.value.message.locations == ("The detector cannot score 'dragon'",)


@pytest.mark.slow
@pytest.mark.network
def test_coco_layouts_and_detr_run_on_toy_flux(run_benchmark, detr, monkeypatch):
    monkeypatch.setattr("tools.benchmarks.accuracy.detr.Detr", lambda: detr)
    # By default DETR upscales the 256 px images to 800 px, which takes most of the run's time.
    monkeypatch.setattr(detr._pipeline.image_processor, "do_resize", False)
    results, report = run_benchmark("--checkpoint", TOY_FLUX, "--everyday", "--count", 1, "--steps", 2)
    assert {"plain", "set mask", "apply"} <= results.keys()
    # The toy model generates shapes, which are not COCO classes.
    assert all(metrics["in place"][0] == 0 for metrics in results.values())
    assert "detr-resnet-50" in report


def test_diffusion_model_without_components_names_missing_options(tmp_path):
    weights = {
        key.removeprefix(DIFFUSION_MODEL_PREFIX): weight
        for key, weight in load_file(TOY_FLUX).items()
        if key.startswith(DIFFUSION_MODEL_PREFIX)
    }
    save_file(weights, tmp_path / "diffusion_model.safetensors")
    with pytest.raises(UsageError, match="--text-encoders and --vae"):
        load_model_under_test(tmp_path / "diffusion_model.safetensors")


def test_select_rows_accepts_only_runnable_methods():
    unet, flux = load_model_under_test(TOY_UNET), load_model_under_test(TOY_FLUX)
    assert select_rows((), unet, has_adapter=False) == ["plain", "set mask", "apply", "paper", "strict"]
    assert select_rows(["no top-k", "adapter"], unet, has_adapter=True) == ["no top-k", "adapter"]
    for model_under_test, row, expected_pattern in (
        (unet, "adapter+strict", "requires --adapter"),
        (unet, "attention couple", "requires --rivals"),
        (flux, "set area", "'set area' is not supported .* 'plain', 'set mask', 'apply',"),
    ):
        with pytest.raises(UsageError, match=expected_pattern):
            select_rows([row], model_under_test, has_adapter=False)


def test_every_dit_family_has_sampling_defaults():
    assert DIT_DEFAULTS.keys() == {family.name for family in FAMILIES.values()}
