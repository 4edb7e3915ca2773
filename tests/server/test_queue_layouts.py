"""docs/queue_layouts.py, and the two templates that evaluate their images, on a real server."""

import io
import json
import random
import subprocess
import sys
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from helpers.templates import (
    TOY_MODEL_FILES,
    create_dataset_workflow,
    get_final_layout,
    get_node_inputs,
    load_toy_template,
    substitute_toy_detector,
)
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from docs.queue_layouts import (
    PromptFailedError,
    download_images,
    queue_prompt,
    request_json,
    send_request,
    wait_for_outputs,
)
from tools.comfyui.workflows import load_template, set_inputs
from tools.paths import ROOT
from tools.toy_models.unet.coco_export import PHRASES
from tools.toy_models.unet.detector import detect_shapes
from tools.toy_models.unet.scenes import create_caption, sample_scene

TOY_MEGAPIXELS = 256**2 / 1024**2
SCRIPT_COMMAND = [sys.executable, ROOT / "docs" / "queue_layouts.py"]
PIXEL_TABLE = "phrase,x0,y0,x1,y1\nred circle,20,20,120,120"
PHOTO_BBOX = [400, 300, 2000, 2000]


STORYBOARD = """scene,caption,phrase,prompt,text,depth,x0,y0,x1,y1,width,height
1.1,a red circle and a blue square on a white background,red circle,a large red circle,,1,0.1,0.1,0.6,0.6,128,64
1.1,,blue square,,OPEN,2,0.3,0.3,0.9,0.9,128,64
1.2,a blue square on a grey background,blue square,a small blue square,,,0.2,0.2,0.8,0.8,64,128
"""
FRACTION_TABLE = "phrase,x0,y0,x1,y1\nred circle,0.1,0.1,0.5,0.5"


class ScriptResult(NamedTuple):
    exit_code: int
    stdout_lines: list[str]
    stderr_lines: list[str]


@pytest.fixture
def start_script(server, tmp_path):
    def start_process(workflow, *arguments):
        (tmp_path / "workflow.json").write_text(json.dumps(workflow))
        command = [*SCRIPT_COMMAND, "workflow.json", *arguments, "--server", server.address]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start_process


@pytest.fixture
def run_script(start_script):
    def run_process(workflow, *arguments):
        process = start_script(workflow, *arguments)
        stdout, stderr = process.communicate(timeout=900)
        return ScriptResult(process.returncode, stdout.splitlines(), stderr.splitlines())

    return run_process


def corners_to_bbox(corners):
    x0, y0, x1, y1 = corners
    return [x0, y0, x1 - x0, y1 - y0]


def create_scene_coco(image_count):
    """Return a COCO document of random scenes that the toy UNet can generate."""
    rng, images, annotations = random.Random(0), [], []
    for image_id in range(image_count):
        scene = sample_scene(rng, rng.choice([(256, 256), (256, 256), (320, 256)]), rng.choice([1, 2, 2]))
        width, height = scene.size
        caption = create_caption(scene)
        images.append(
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": width, "height": height, "caption": caption}
        )
        annotations += [
            {"image_id": image_id, "category_id": PHRASES.index(item.phrase), "bbox": corners_to_bbox(item.box)}
            for item in scene.objects
        ]
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(PHRASES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def create_photo_coco_json(*bboxes):
    """Return COCO JSON with one 4032 x 3024 image per box. An image whose box is None has no annotations."""
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 4032, "height": 3024} for index in range(len(bboxes))]
    annotations = [{"image_id": index, "category_id": 1, "bbox": bbox} for index, bbox in enumerate(bboxes) if bbox]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "dragon"}]})


def create_one_step_workflow(megapixels):
    return create_dataset_workflow(megapixels, steps=1, method="fast", batch_size=1, keep="the best")


def detect_objects(image_file):
    return detect_shapes(np.asarray(Image.open(image_file))).detections


def compute_annotation_ious(directory):
    """Return each annotation's IoU with its object, by the benchmark's detector, which did not select the images."""
    coco, ious = COCO(directory / "annotations.json"), []
    for image_id, image in coco.imgs.items():
        detections = detect_objects(directory / image["file_name"])
        for annotation in coco.imgToAnns[image_id]:
            class_name = coco.cats[annotation["category_id"]]["name"]
            bboxes = [corners_to_bbox(detection.box) for detection in detections if detection.phrase == class_name]
            ious.append(coco_mask.iou([annotation["bbox"]], bboxes, [0] * len(bboxes)).max() if bboxes else 0)
    return np.array(ious)


def list_sampled_sources(server, dataset_name):
    """Return the `source` of each prompt that the server has run for a dataset."""
    prompts = (entry["prompt"][2] for entry in request_json(f"{server.address}/api/history").values())
    save_inputs = (inputs for prompt in prompts for inputs in get_node_inputs(prompt, "LayoutControlSaveDataset"))
    return [inputs["source"] for inputs in save_inputs if inputs["folder"] == dataset_name]


@pytest.mark.slow
def test_script_resumes_after_kill_and_writes_accurate_dataset(server, start_script, run_script, tmp_path):
    document, directory = create_scene_coco(30), server.base_directory / "output" / "thirty"
    document["images"].insert(3, {"id": 99, "file_name": "bad.jpg", "width": 256, "height": 256})
    document["annotations"].append({"image_id": 99, "category_id": 0, "bbox": [9, 9, 0, 50]})
    (tmp_path / "coco.json").write_text(json.dumps(document))
    arguments = create_dataset_workflow(steps=12, batch_size=1), "thirty", "coco.json", "--count", "1", "--tries", "12"
    with start_script(*arguments) as process:
        try:
            assert any("15 of 30 images" in line for line in process.stdout)
        finally:
            process.kill()
    files_before_resume = {path: path.read_bytes() for path in directory.glob("images/*")}
    assert 15 <= len(files_before_resume) <= 16

    exit_code, progress, (failure,) = run_script(*arguments)
    assert exit_code == 1
    assert failure.startswith("coco.json: Image at index 3 ('bad.jpg'): Region 1")
    assert progress[0].endswith(("15 of 30 images", "16 of 30 images"))
    assert "30 of 30" in progress[-1]
    images = json.loads((directory / "annotations.json").read_text())["images"]
    assert [(image["source"].split()[0], image["width"], image["caption"]) for image in images] == [
        (image["file_name"], image["width"], image["caption"]) for image in document["images"] if image["id"] != 99
    ]
    assert len(list(directory.glob("images/*"))) == 30
    assert all(path.read_bytes() == content for path, content in files_before_resume.items())
    journal = [json.loads(line) for line in (tmp_path / "thirty.progress").read_text().split("\n")[1:]]
    run_count = len(list_sampled_sources(server, "thirty"))
    assert run_count == 30 + sum(event.get("made") == 0 for event in journal)
    ious = compute_annotation_ious(directory)
    accuracy = (ious >= 0.75).mean()
    print(f"{run_count} runs. Of {len(ious)} labels, {accuracy:.1%} have an IoU of 0.75. Mean {ious.mean():.3f}")
    assert len(ious) == len(document["annotations"]) - 1
    assert accuracy >= 0.95

    # After the invalid layout is corrected and the journal is deleted, only that layout is sampled.
    document["annotations"][-1]["bbox"] = [60, 60, 110, 110]
    document["images"][3]["caption"] = f"a {PHRASES[0]} on a white background"
    (tmp_path / "coco.json").write_text(json.dumps(document))
    (tmp_path / "thirty.progress").unlink()
    assert run_script(*arguments).exit_code == 0
    assert {source.split()[0] for source in list_sampled_sources(server, "thirty")[run_count:]} == {"bad.jpg"}


def test_script_rejects_path_as_dataset_name(run_script, tmp_path):
    (tmp_path / "t.csv").write_text("red circle,0.1,0.1,0.5,0.5")
    result = run_script(create_dataset_workflow(), "a/train", "t.csv")
    assert result.exit_code == 2
    assert "a/train" in result.stderr_lines[-1]
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
def test_script_meets_count_exactly_and_stops_after_tries(server, run_script, tmp_path):
    (tmp_path / "t.csv").write_text("image,label,x0,y0,x1,y1\na,dragon,50,50,200,200\nb,red circle,50,50,200,200")
    workflow = set_inputs(create_dataset_workflow(steps=4, method="fast", extra_things="never fail"), skip="red circle")
    for _ in range(2):
        result = run_script(workflow, "counted", "t.csv", "--count=3", "--tries=2", "--canvas", "256", "256")
        assert result.exit_code == 1
        (failure,) = (line for line in result.stderr_lines if "--tries" in line)
        assert failure.startswith("t.csv, a: ")
        assert "0 of 3 images" in failure
        assert "--tries (2)" in failure
        findings = result.stderr_lines[result.stderr_lines.index(failure) + 1 :]
        assert findings.count("  Region 1 ('dragon') is missing") == 1
        assert Counter(source[0] for source in list_sampled_sources(server, "counted")) == {"a": 2, "b": 2}
    distinct_images = {path.read_bytes() for path in (server.base_directory / "output" / "counted").glob("images/*")}
    assert len(distinct_images) == 3


def test_script_saves_images_for_each_layout_through_import_node(run_script, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps(create_scene_coco(2)))
    workflow = set_inputs(load_toy_template("boxdiff_import"), steps=1, method="fast")
    workflow = set_inputs(workflow, ("EmptyLatentImage",), width=64, height=64)
    for _ in range(2):
        assert run_script(workflow, "imported", "two.json", "--count", "2").exit_code == 0
        paths = sorted((tmp_path / "imported").iterdir())
        assert [path.stem for path in paths] == [
            "0001_two_0001_0_1",
            "0001_two_0001_0_2",
            "0001_two_0002_1_1",
            "0001_two_0002_1_2",
        ]
    prompts = [json.loads(Image.open(path).info["prompt"]) for path in paths]
    assert len({get_node_inputs(prompt, "KSampler")[0]["seed"] for prompt in prompts}) == 4


def test_script_saves_images_for_each_layout_through_editor_node(run_script, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps(create_scene_coco(2)))
    (tmp_path / "pixels.csv").write_text(PIXEL_TABLE)
    (tmp_path / "utf16.csv").write_text("phrase", encoding="utf-16")
    workflow = set_inputs(load_toy_template("boxdiff_rabbit"), steps=1, method="fast")
    caption_warning, failure = run_script(workflow, "edited", "utf16.csv", "pixels.csv", "two.json").stderr_lines
    assert caption_warning.endswith(": pixels.csv")
    assert failure.startswith("utf16.csv: ")
    assert "UTF-8" in failure
    assert len(list((tmp_path / "edited").iterdir())) == 3


def read_saved_prompts(directory):
    """Return the size and the API workflow of each image, by file stem."""
    images = {path.stem: Image.open(path) for path in sorted(directory.iterdir())}
    return {stem: (image.size, json.loads(image.info["prompt"])) for stem, image in images.items()}


@pytest.mark.parametrize("template", ["two_loras_sdxl", "regions_flux", "boxdiff_import"])
def test_script_runs_spreadsheet_scenes_as_complete_layouts(run_script, tmp_path, template):
    (tmp_path / "story.csv").write_text(STORYBOARD + "1.10,an empty white background,,,,,,,,,64,64")
    result = run_script(set_inputs(load_toy_template(template), steps=1), "out", "story.csv")
    assert result.exit_code == 0, result.stderr_lines
    saved = read_saved_prompts(tmp_path / "out")
    assert list(saved) == ["0001_story_0001_1_1_1", "0001_story_0002_1_2_1", "0001_story_0003_1_10_1"]
    sizes, prompts = zip(*saved.values(), strict=True)
    assert sizes == ((128, 64), (64, 128), (64, 64))
    assert [get_node_inputs(prompt, "LayoutControlTextEncode")[0]["text"] for prompt in prompts] == [
        "a red circle and a blue square on a white background",
        "a blue square on a grey background",
        "an empty white background",
    ]
    if template == "two_loras_sdxl":
        loras = [get_node_inputs(prompt, "LayoutControlRegionLoRA") for prompt in prompts]
        assert [[lora["phrase"] for lora in scene_loras] for scene_loras in loras] == [
            ["red circle", "blue square"],
            ["blue square"],
            [],
        ]


def test_script_names_uncaptioned_scenes_and_resumes_with_unnumbered_names(run_script, tmp_path):
    rows = ["scene,caption,phrase,x0,y0,x1,y1", "a,a red circle,red circle,.1,.1,.5,.5", "b,,red circle,.1,.1,.5,.5"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    workflow = set_inputs(load_toy_template("small_model"), steps=1)
    result = run_script(workflow, "out", "t.csv")
    (warning,) = (line for line in result.stderr_lines if "no caption" in line)
    assert warning.endswith(": t.csv, b")
    for number, scene in enumerate("ab", 1):
        (tmp_path / f"out/0001_t_{number:04}_{scene}_1.png").rename(tmp_path / f"out/0001_t_{scene}_1.png")
    (tmp_path / "t.csv").write_text("\n".join([*rows, "c,a white background,,,,,"]))
    assert run_script(workflow, "out", "t.csv").exit_code == 0
    assert list(read_saved_prompts(tmp_path / "out")) == ["0001_t_a_1", "0001_t_b_1", "0001_t_c_1"]


def test_script_passes_regional_prompts_lettering_and_depth_to_model(run_script, tmp_path):
    first_scene = "".join(STORYBOARD.splitlines(keepends=True)[:3])
    edits = [("", ""), ("a large red circle", "a green triangle"), ("OPEN", "green"), (",,1,0.1", ",,3,0.1")]
    for index, (old, new) in enumerate(edits):
        (tmp_path / f"{index}.csv").write_text(first_scene.replace(old, new))
    workflow = set_inputs(load_toy_template("regions_flux"), steps=2)
    assert run_script(workflow, "out", *(f"{index}.csv" for index in range(len(edits)))).exit_code == 0
    assert len({Image.open(path).tobytes() for path in (tmp_path / "out").iterdir()}) == len(edits)


def test_script_keeps_prompt_and_size_on_request_and_reads_units(run_script, tmp_path):
    (tmp_path / "t.csv").write_text("caption,phrase,x0,y0,x1,y1,width,height\nunused,red circle,10,10,50,50,64,64")
    workflow = set_inputs(load_toy_template("small_model"), steps=1)
    (error,) = run_script(workflow, "out", "t.csv", "--units", "inches").stderr_lines
    assert all(text in error for text in ("`--units`", "inches", "percentages"))
    assert run_script(workflow, "out", "t.csv", "--units", "percentages", "--keep-prompt", "--keep-size").exit_code == 0
    ((size, prompt),) = read_saved_prompts(tmp_path / "out").values()
    assert size == (256, 256)
    assert get_node_inputs(prompt, "LayoutControlTextEncode") == get_node_inputs(workflow, "LayoutControlTextEncode")
    assert get_final_layout(prompt)[0].shape.corners == (0.1, 0.1, 0.5, 0.5)


def test_script_fails_if_no_scene_has_lora_phrase(run_script, tmp_path):
    (tmp_path / "t.csv").write_text(FRACTION_TABLE)
    result = run_script(set_inputs(load_toy_template("two_loras_sdxl"), steps=1), "out", "t.csv")
    assert result.exit_code == 1
    assert "'blue square'" in result.stderr_lines[-1]
    assert not (tmp_path / "out").exists()


def wait_for_queue_item(server, queue_name):
    """Return the id of the first prompt in `queue_running` or `queue_pending`."""
    deadline = time.monotonic() + 60
    while not (queue := request_json(f"{server.address}/api/queue")[queue_name]):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return queue[0][1]


def test_script_reports_deleted_and_interrupted_prompts(server, start_script, run_script, tmp_path):
    (tmp_path / "t.csv").write_text(FRACTION_TABLE)
    workflow = set_inputs(load_toy_template("small_model"), steps=1)
    with start_script(set_inputs(load_toy_template("small_model"), steps=1000), "blocking", "t.csv") as blocking:
        try:
            wait_for_queue_item(server, "queue_running")
            with start_script(workflow, "out", "t.csv") as deleted:
                prompt_id = wait_for_queue_item(server, "queue_pending")
                send_request(f"{server.address}/api/queue", {"delete": [prompt_id]})
                assert prompt_id in deleted.communicate(timeout=60)[1]
        finally:
            send_request(f"{server.address}/api/interrupt", {})
        assert "cancelled" in blocking.communicate(timeout=60)[1]
    assert (deleted.returncode, blocking.returncode) == (1, 1)
    assert run_script(workflow, "out", "t.csv").exit_code == 0
    assert len(list((tmp_path / "out").iterdir())) == 1


def test_wait_for_outputs_raises_after_history_is_cleared(server):
    prompt_id = queue_prompt(server.address, set_inputs(load_toy_template("small_model"), steps=1))
    wait_for_outputs(server.address, prompt_id)
    send_request(f"{server.address}/api/history", {"delete": [prompt_id]})
    with pytest.raises(PromptFailedError, match=prompt_id):
        wait_for_outputs(server.address, prompt_id)


def test_script_replaces_image_deleted_from_dataset(server, run_script, tmp_path):
    (tmp_path / "big.json").write_text(create_photo_coco_json(PHOTO_BBOX))
    arguments = create_one_step_workflow(0.01), "curated", "big.json", "--count", "2"
    directory = server.base_directory / "output" / "curated"
    assert run_script(*arguments).exit_code == 0
    deleted_path = min(directory.glob("images/*"))
    deleted_pixels = Image.open(deleted_path).tobytes()
    deleted_path.unlink()
    assert run_script(*arguments).exit_code == 0
    pixels = [Image.open(path).tobytes() for path in directory.glob("images/*")]
    assert len(pixels) == 2
    assert deleted_pixels not in pixels


def test_training_template_accepts_dataset_that_script_saved(server, run_script, tmp_path):
    (tmp_path / "story.csv").write_text(STORYBOARD)
    # One step draws no detectable object, so Layout Check skips the regions, which keeps them as labels.
    dataset_workflow = set_inputs(create_one_step_workflow(0), skip="red circle\nblue square")
    assert run_script(dataset_workflow, "storyboard", "story.csv").exit_code == 0
    workflow = set_inputs(load_toy_template("layoutdiffuse_train"), steps=1, resolution=64, name="storyboard")
    wait_for_outputs(server.address, queue_prompt(server.address, set_inputs(workflow, folder="storyboard [output]")))
    assert (server.base_directory / "output" / "layoutdiffuse" / "storyboard.safetensors").exists()


def test_script_reports_invalid_workflow_once(run_script, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps(create_scene_coco(2)))
    exit_code, _, (heading, error) = run_script(
        set_inputs(load_template("best_of_four"), **TOY_MODEL_FILES), "out", "two.json"
    )
    assert exit_code == 1
    assert heading == "ComfyUI rejected the workflow."
    assert "rt_detr_v4" in error
    assert "no Layout Import and no Layout Editor" in run_script({}, "out", "two.json").stderr_lines[-1]


def test_script_scales_photo_size_once_and_resumes_at_any_scale(server, run_script, tmp_path):
    assert (
        get_node_inputs(load_template("labelled_dataset"), "LayoutControlImport")[0]["megapixels"] == 512**2 / 1024**2
    )
    (tmp_path / "big.json").write_text(create_photo_coco_json(PHOTO_BBOX))
    for megapixels in (0.01, 0.02):
        assert run_script(create_one_step_workflow(megapixels), "scaled", "big.json").exit_code == 0
    (path,) = (server.base_directory / "output" / "scaled").glob("images/*")
    assert Image.open(path).size == (112, 96)
    # Existing datasets store this id, and a run resumes only if it stays the same.
    assert list_sampled_sources(server, "scaled") == ["big.json 160557aad650"]


def test_script_skips_and_counts_images_without_annotations(server, run_script, tmp_path):
    (tmp_path / "some.json").write_text(create_photo_coco_json(None, PHOTO_BBOX, None))
    (tmp_path / "none.json").write_text(create_photo_coco_json(None))
    result = run_script(create_one_step_workflow(0.01), "some", "some.json", "none.json")
    assert result.exit_code == 0
    assert result.stderr_lines == [
        "Skipped 3 images with no region of `strength` above 0: some.json, 0.jpg; some.json, 2.jpg; none.json"
    ]
    assert "1 of 1 images" in result.stdout_lines[-1]
    assert [source.split()[0] for source in list_sampled_sources(server, "some")] == ["1.jpg"]


def test_script_errors_name_command_line_options(run_script, tmp_path):
    cases = {
        "yolo.txt": ("0 0.5 0.5 0.2 0.2", "`--class-names`"),
        "unlabeled.json": ('{"bboxes": [[0.1, 0.1, 0.5, 0.5]]}', "`--class-names`"),
        "pixels.csv": (PIXEL_TABLE, "`--canvas`"),
        "order.txt": ("dog 0.1 0.1 0.5 0.5", "`--coordinates`"),
    }
    for name, (text, _) in cases.items():
        (tmp_path / name).write_text(text)
    errors = run_script(create_dataset_workflow(), "unread", *cases).stderr_lines
    for error, (_, expected_option) in zip(errors, cases.values(), strict=True):
        assert expected_option in error


def test_script_errors_name_workflow_inputs_that_are_in_effect(run_script, tmp_path):
    (tmp_path / "pixels.csv").write_text(PIXEL_TABLE)
    workflow = set_inputs(create_dataset_workflow(), ("LayoutControlImport",), width=8, height=8)
    (error,) = run_script(workflow, "unread", "pixels.csv").stderr_lines
    assert "the workflow's `width`" in error


@pytest.mark.slow
def test_best_of_four_template_saves_highest_scoring_image(server):
    workflow = set_inputs(substitute_toy_detector(load_toy_template("best_of_four")), cfg=3, steps=12)
    prompt_id = queue_prompt(server.address, workflow)
    (image,) = download_images(server.address, wait_for_outputs(server.address, prompt_id))
    outputs = wait_for_outputs(server.address, prompt_id).values()
    (report,) = (output["text"][0] for output in outputs if len(output.get("images", ())) == 4)
    # A heading reads "Image 2 passes: 0.91, kept".
    headings = [line for line in report.splitlines() if line.startswith("Image")]
    (kept_heading,) = (line for line in headings if line.endswith("kept"))
    assert len(headings) == 4
    assert kept_heading.split()[2:4] == max(line.split()[2:4] for line in headings)
    detected_boxes = {detection.phrase: detection.box for detection in detect_objects(io.BytesIO(image))}
    for region in get_final_layout(workflow):
        expected_bbox = [256 * value for value in corners_to_bbox(region.shape.corners)]
        assert coco_mask.iou([expected_bbox], [corners_to_bbox(detected_boxes[region.phrase])], [0]).item() >= 0.5


@pytest.mark.slow
def test_dataset_template_pairs_each_caption_with_its_images(server):
    workflow = create_dataset_workflow(TOY_MEGAPIXELS, steps=12, folder="from template")
    (inputs,) = get_node_inputs(workflow, "LayoutControlImport")
    replacements = {
        "in a park": "",
        "in a field": "on a white background",
        "horse": "red circle",
        "sheep": "blue square",
    }
    for old, new in replacements.items():
        inputs["text"] = inputs["text"].replace(old, new)
    wait_for_outputs(server.address, queue_prompt(server.address, workflow))
    directory = server.base_directory / "output" / "from template"
    images = json.loads((directory / "annotations.json").read_text())["images"]
    # The toy UNet cannot generate a dog, so no image of the first layout is kept.
    assert {(image["source"], image["caption"]) for image in images} == {
        ("field", "a red circle and a blue square on a white background")
    }
    assert {(image["width"], image["height"]) for image in images} == {(256, 256)}
    assert compute_annotation_ious(directory).min() > 0.75
