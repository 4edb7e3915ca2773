"""Runs each template with its shipped settings on a real server, and checks its note and thumbnail."""

import io
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers.annotation_files import import_layout
from helpers.layouts import DATA
from helpers.sampling import write_gligen
from helpers.templates import (
    TEMPLATES,
    TOY_MODEL_FILES,
    get_final_layout,
    get_node_inputs,
    is_dit_workflow,
    load_toy_template,
    measure_placements,
    skip_if_nodes_are_missing,
)
from layout_control.patches.comfyui import keys
from layout_control.patches.layoutdiffuse.adapter import CLASS_EMBEDDING_KEY
from PIL import Image, ImageDraw
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from docs.queue_layouts import RequestRejectedError, download_images, queue_prompt, request_json, wait_for_outputs
from tools.comfyui.in_process import call_node
from tools.comfyui.workflows import TOY_TEMPLATE, find_template_files, load_template, set_inputs
from tools.paths import TOY_ADAPTER, TOY_FLUX
from tools.toy_models.flux.detector import PALETTE
from tools.toy_models.unet.coco_export import write_dataset
from tools.toy_models.unet.detector import detect_shapes

BOX_PROMPT_TEMPLATE = "boxes_moss_image"
"""The toy models cannot read its prompt."""
TOY_FLUX_TEMPLATE = "small_flux"
DIT_TEMPLATES = [name for name in TEMPLATES if is_dit_workflow(load_template(name))]
UNET_TEMPLATES = [name for name in TEMPLATES if name not in (*DIT_TEMPLATES, TOY_FLUX_TEMPLATE)]
DETECTOR_TEMPLATES = ("best_of_four", "labelled_dataset")
"""test_queue_layouts.py tests their images."""
PLACEMENT_TEMPLATES = [name for name in UNET_TEMPLATES if name not in (TOY_TEMPLATE, *DETECTOR_TEMPLATES)]
GROUNDED_PROMPT_TEMPLATES = [
    name
    for name in UNET_TEMPLATES
    if get_node_inputs(load_template(name), "LayoutControlTextEncode") and name != "labelled_dataset"
]
SAMPLER_NODES = ("KSampler", "KSamplerAdvanced", "BoxDiffSampler")
GUIDANCE_NODES = ("BoxDiffSampler", "BoxDiffApply", "LayoutControlApply", "LayoutDiffuseApply")
EMPTY_LATENT_NODES = ("EmptyLatentImage", "EmptySD3LatentImage", "EmptyFlux2LatentImage", "EmptyHunyuanLatentVideo")
MODEL_FILE_INPUTS = (*TOY_MODEL_FILES, "unet_name", "clip_name", "clip_name1", "clip_name2", "vae_name")
REMAINING_TRAINING_STEPS = 3
DIT_BATCH_SIZES = {"regions_qwen_image_2_1": 4, "regions_wan": 4}


def write_resume_checkpoint(server, adapter):
    """Write a checkpoint with `adapter`'s weights, a few steps from the end: full training is too slow for a test."""
    workflow = load_toy_template("layoutdiffuse_train")
    (training_inputs,) = get_node_inputs(workflow, "LayoutDiffuseTrain")
    total_steps = training_inputs["steps"]
    dataset_directory = server.base_directory / "input" / training_inputs["folder"]
    dataset_directory.mkdir()
    write_dataset(dataset_directory, 60)
    wait_for_outputs(server.address, queue_prompt(server.address, set_inputs(workflow, steps=1)))

    path = server.base_directory / "output" / "layoutdiffuse" / f"{training_inputs['name']}.resume"
    metadata = read_metadata(path)
    adapter_config = json.loads(read_metadata(TOY_ADAPTER)["configuration"])
    metadata["background_sees_classes"] = json.dumps(adapter_config["background_sees_classes"])
    state = {key: tensor.clone() for key, tensor in load_file(path).items()} | dict(adapter.weights)
    class_ids = [adapter.class_names.index(name) for name in json.loads(metadata["identity"])[-1]]
    state[CLASS_EMBEDDING_KEY] = state[CLASS_EMBEDDING_KEY][[*class_ids, -1]]
    state["losses"] = state["losses"].repeat(total_steps - REMAINING_TRAINING_STEPS)
    save_file(state, path, metadata)


def write_two_tone_circle(path):
    """Write a red circle whose left half is darker, on a transparent background."""
    image = Image.new("RGBA", (300, 240))
    ImageDraw.Draw(image).ellipse((20, 20, 219, 219), (230, 30, 30))
    ImageDraw.Draw(image).pieslice((20, 20, 219, 219), 90, 270, (180, 20, 20))
    image.save(path)


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture(scope="module")
def generate_images(server, toy_model, toy_adapter):
    """A function that runs a workflow and returns its saved images as arrays."""
    write_gligen(toy_model.model, server.base_directory / "models" / "gligen" / TOY_MODEL_FILES["gligen_name"])
    write_resume_checkpoint(server, toy_adapter)
    write_two_tone_circle(server.base_directory / "input" / "example.png")

    def run_workflow(workflow):
        outputs = wait_for_outputs(server.address, queue_prompt(server.address, workflow))
        png_files = download_images(server.address, outputs)
        return [np.asarray(Image.open(io.BytesIO(png_bytes))) for png_bytes in png_files]

    return run_workflow


def find_misplaced_objects(image, workflow):
    """Return the metrics of each object that is mostly outside its region, or too small for it, by phrase."""
    return {
        phrase: metrics
        for phrase, metrics in measure_placements(image, get_final_layout(workflow)).items()
        if metrics.inside_fraction <= 0.5 or metrics.fill_ratio <= 0.4
    }


@pytest.mark.slow
def test_toy_model_template_follows_layout_unmodified(generate_images):
    workflow = load_template(TOY_TEMPLATE)
    (image,) = generate_images(workflow)
    result = detect_shapes(image)
    assert not result.malformed_count and not result.has_artifacts
    assert sorted((f"a {detection.phrase}", detection.box) for detection in result.detections) == sorted(
        (region.phrase, pytest.approx([256 * coordinate for coordinate in region.shape.corners], abs=16))
        for region in get_final_layout(workflow)
    )


@pytest.mark.slow
def test_toy_flux_template_follows_layout_unmodified(generate_images):
    workflow = load_template(TOY_FLUX_TEMPLATE)
    (image,) = generate_images(workflow)
    layout = [replace(region, phrase=region.phrase.removeprefix("a ")) for region in get_final_layout(workflow)]
    placements = measure_placements(image, layout, PALETTE)
    assert len(placements) == 2
    assert all(metrics.inside_fraction > 0.8 and metrics.fill_ratio > 0.5 for metrics in placements.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACEMENT_TEMPLATES)
def test_unet_template_places_objects_only_with_guidance(generate_images, name):
    workflow = load_toy_template(name)
    (guided_image,) = generate_images(workflow)
    assert not find_misplaced_objects(guided_image, workflow)
    (unguided_image,) = generate_images(set_inputs(workflow, GUIDANCE_NODES, step_size=0, strength=0))
    assert find_misplaced_objects(unguided_image, workflow)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DIT_TEMPLATES if name != BOX_PROMPT_TEMPLATE])
def test_dit_template_places_objects_better_than_chance(generate_images, name):
    """Averages over a batch, because the toy Flux often fails at these settings. Chance level is the region's area."""
    workflow = set_inputs(load_toy_template(name), batch_size=DIT_BATCH_SIZES.get(name, 8))
    layout = get_final_layout(workflow)
    inside_fractions = [
        metrics.inside_fraction
        for image in generate_images(workflow)
        for metrics in measure_placements(image, layout, PALETTE).values()
    ]
    chance_level = np.mean([region.shape.width * region.shape.height for region in layout])
    assert np.mean(inside_fractions) > 1.5 * chance_level


@pytest.mark.parametrize("name", DIT_TEMPLATES)
def test_dit_template_is_valid_except_for_missing_files(server, name):
    """Covers the nodes that `load_toy_template` replaces."""
    workflow = load_template(name)
    skip_if_nodes_are_missing(server.address, workflow)
    try:
        reply = request_json(f"{server.address}/api/prompt", {"prompt": workflow})
    except RequestRejectedError as error:
        reply = json.loads(str(error))
    errors = [error for node in reply["node_errors"].values() for error in node["errors"]]
    invalid_inputs = {error["extra_info"]["input_name"] for error in errors}
    assert "unet_name" in invalid_inputs and invalid_inputs <= {*MODEL_FILE_INPUTS, "lora_name"}


def test_box_prompt_template_encodes_its_layout(server):
    workflow = load_template(BOX_PROMPT_TEMPLATE)
    skip_if_nodes_are_missing(server.address, workflow)
    (sampler_inputs,) = get_node_inputs(workflow, "KSampler")
    prompt_link = workflow[sampler_inputs["positive"][0]]["inputs"]["text"]
    workflow["prompt"] = {"class_type": "PreviewAny", "inputs": {"source": prompt_link}}
    outputs = wait_for_outputs(server.address, queue_prompt(server.address, workflow))
    actual = import_layout(outputs["prompt"]["text"][0], width=1024, height=1024)
    expected = get_final_layout(workflow)
    assert actual.caption == expected.caption
    assert [(region.phrase, region.text, region.depth, region.shape.corners) for region in actual] == [
        (region.prompt, region.text, region.depth, pytest.approx(region.shape.corners, abs=1 / 1024))
        for region in reversed(expected)
    ]


@pytest.mark.slow
def test_insert_template_shows_loaded_cutout(generate_images):
    (image,) = generate_images(load_toy_template("insert_image"))
    assert image[136, [52, 100], 0].tolist() == pytest.approx([180, 230], abs=12)


@pytest.mark.slow
def test_edit_template_keeps_deleted_region_deleted(generate_images):
    workflow = load_toy_template("layoutdiffuse_edit")
    _, after_inputs = get_node_inputs(workflow, "LayoutControlEditor")
    layout = json.loads(after_inputs["layout"])
    layout["regions"].pop()
    after_inputs["layout"] = json.dumps(layout)
    (image,) = generate_images(workflow)
    assert image[160:240, 108:174].min() > 200


@pytest.mark.slow
def test_placement_check_rejects_gligen_settings_of_release_1(generate_images):
    """Those settings shrink or omit an object with the template's seed, and with about one in three other seeds."""
    workflow = load_toy_template("gligen_with_boxdiff")
    (image,) = generate_images(set_inputs(workflow, denoise=0.55, method="fast", guide_until=0.7, steps=30))
    assert find_misplaced_objects(image, workflow)


def find_partial_denoise_values(workflow):
    """Return each `denoise` other than 1 among the samplers that start from an empty latent."""
    denoise_values = [
        inputs["denoise"] if "denoise" in inputs else 1 - inputs["start_at_step"] / inputs["steps"]
        for node_type in SAMPLER_NODES
        for inputs in get_node_inputs(workflow, node_type)
        if workflow[inputs["latent_image"][0]]["class_type"] in EMPTY_LATENT_NODES
    ]
    assert denoise_values
    return [denoise for denoise in denoise_values if denoise != 1]


def test_templates_fully_denoise_empty_latents():
    """The placement tests miss this: the toy adapter places objects even at a `denoise` near 0.5."""
    for name in TEMPLATES:
        assert find_partial_denoise_values(load_template(name)) == [], name
    released_workflow = json.loads((DATA / "released" / "layoutdiffuse_train_api.json").read_text())
    assert find_partial_denoise_values(released_workflow) == [0.55]


@pytest.mark.slow
def test_training_template_rejects_unknown_class_before_training(generate_images, server):
    workflow = set_inputs(load_template("layoutdiffuse_train"), **TOY_MODEL_FILES, name="rejected", steps=1)
    with pytest.raises(RuntimeError, match="LayoutDiffuseTrain: Region 1 .'dog'.*'red circle'"):
        generate_images(workflow)
    assert not list((server.base_directory / "output").rglob("rejected*"))


@pytest.mark.parametrize("name", find_template_files())
def test_template_note_matches_inputs(name):
    nodes = json.loads(find_template_files()[name].read_text())["nodes"]
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    workflow = load_template(name)
    input_items = [item for node in workflow.values() for item in node["inputs"].items()]
    model_urls = {model["name"]: model["url"] for node in nodes for model in node["properties"].get("models", [])}
    assert model_urls.keys() == {value for key, value in input_items if key in MODEL_FILE_INPUTS} - {
        *TOY_MODEL_FILES.values(),
        TOY_FLUX.name,
    }
    assert all(f"[{file_name}]({url})" in note for file_name, url in model_urls.items())
    assert set(re.findall(r"\*\*(\w+)\*\*", note)) <= {key for key, _ in input_items}
    assert all(value == "strict" for key, value in input_items if key == "method")
    if "50 steps at CFG 7.5" in note:
        assert ("steps", 50) in input_items and ("cfg", 7.5) in input_items
    assert all(
        json.loads(inputs["layout"])["version"] >= 2 for inputs in get_node_inputs(workflow, "LayoutControlEditor")
    )


@pytest.mark.parametrize("name", GROUNDED_PROMPT_TEMPLATES)
def test_template_prompt_grounds_every_region(toy_model, name):
    workflow = load_template(name)
    inputs, *_ = get_node_inputs(workflow, "LayoutControlTextEncode")
    ((_, options),), prompt, _ = call_node(
        "LayoutControlTextEncode", clip=toy_model.clip, layout=get_final_layout(workflow), text=inputs["text"]
    )
    assert prompt == inputs["text"]
    assert all(
        region.modifier_tokens if region.regional_prompt else region.tokens for region in options[keys.LAYOUT].regions
    )


def test_thumbnails_are_distinct_layout_diagrams():
    """A thumbnail shows the layout on a dark background, so that it cannot be mistaken for a model's output."""
    thumbnails = {name: Image.open(path.with_suffix(".jpg")) for name, path in find_template_files().items()}
    assert all(image.size == (400, 400) and np.median(image.convert("L")) < 100 for image in thumbnails.values())
    channels = {name: np.asarray(image, np.int16).transpose(2, 0, 1).copy() for name, image in thumbnails.items()}
    for first, second in itertools.combinations(thumbnails, 2):
        is_different = np.abs(channels[first] - channels[second]).max(0) > 20
        assert is_different.mean() > 0.1, (first, second)
