"""Runs workflows through the HTTP API of a real server."""

import asyncio
import json
import random
import re
import subprocess
import sys

import comfyui_version
import layout_control
import numpy as np
import psutil
import pytest
from PIL import Image

from docs.queue_layouts import queue_prompt, send_request, wait_for_outputs
from tools.comfyui.server import prepare_base_directory, run_server
from tools.comfyui.workflows import load_template, retarget_to_toy_model, set_inputs
from tools.paths import ROOT
from tools.toy_models.unet.detector import detect_shapes

ZERO_AREA_BOX = [0.5, 0.5, 0.5, 1]


def create_layout_json(box, **region_fields):
    return json.dumps({"version": 1, "regions": [{"phrase": "red circle", **region_fields, "box": box}]})


def create_toy_workflow(template_name, **inputs):
    return set_inputs(retarget_to_toy_model(load_template(template_name)), **inputs)


def run_workflow(server, workflow):
    """Return the UI outputs of the workflow's nodes, by node id."""
    return wait_for_outputs(server.address, queue_prompt(server.address, workflow))


def test_every_node_has_help_page_description_and_tooltips(server):
    object_info = json.loads(send_request(f"{server.address}/api/object_info"))
    pack_nodes = {name: node for name, node in object_info.items() if node["category"].startswith("Layout Control")}
    assert pack_nodes.keys() == {path.stem for path in (ROOT / "web" / "docs").glob("*.md")}
    for name, node in pack_nodes.items():
        inputs = {**node["input"]["required"], **node["input"].get("optional", {})}
        assert node["description"] and all(options.get("tooltip") for _, options in inputs.values()), name


def test_queue_layouts_samples_valid_files_and_reports_invalid_ones(server, tmp_path):
    workflow = create_toy_workflow("boxdiff_rabbit", steps=10, method="strict", text="")
    set_inputs(workflow, ("LayoutControlTextEncode",), text="a red circle on a white background")
    (tmp_path / "workflow.json").write_text(json.dumps(workflow))
    layout_files = {
        "bad.json": create_layout_json(ZERO_AREA_BOX),
        "left.json": create_layout_json([0.05, 0.3, 0.45, 0.7], strenght=0),  # The misspelled key causes a warning.
        "right.csv": "phrase,x0,y0,x1,y1\nred circle,0.55,0.3,0.95,0.7",
    }
    for file_name, content in layout_files.items():
        (tmp_path / file_name).write_text(content)
    script = ROOT / "docs" / "queue_layouts.py"
    command = [sys.executable, script, "workflow.json", "out", *layout_files, "--server", server.address]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 1
    warning, failure = process.stderr.splitlines()
    assert warning.startswith("left.json: Region 1") and "'strenght'" in warning
    assert failure.startswith("bad.json: Region 1")
    left_box, right_box = (
        detect_shapes(np.asarray(Image.open(path))).detections[0].box for path in sorted((tmp_path / "out").iterdir())
    )
    assert left_box[2] < 140 and right_box[0] > 116


def test_layout_error_reaches_client_with_region_label(server):
    workflow = create_toy_workflow("boxdiff_rabbit", layout=create_layout_json(ZERO_AREA_BOX))
    with pytest.raises(RuntimeError, match=r"Region 1 \('red circle'\): .*\barea\b"):
        run_workflow(server, workflow)


def test_get_running_node_reads_prompt_and_extra_data_from_queue_entry(server):
    """The contract for `PromptQueue.get_current_queue_volatile` and the positions in its entries."""
    workflow = create_toy_workflow("boxdiff_rabbit", steps=2, width=64, height=64, step_size=0)
    (sampler_id,) = (node_id for node_id, node in workflow.items() if node["class_type"] == "BoxDiffSampler")
    report_links = [sampler_id, 1], [sampler_id, 2]
    unlinked_workflow = {
        node_id: node
        for node_id, node in workflow.items()
        if not any(value in report_links for value in node["inputs"].values())
    }
    loss_preview = {"class_type": "PreviewImage", "inputs": {"images": [sampler_id, 2]}}
    notices_by_run = []
    for prompt in (unlinked_workflow, unlinked_workflow, unlinked_workflow | {"loss": loss_preview}):
        prompt_id = queue_prompt(server.address, prompt)
        wait_for_outputs(server.address, prompt_id)
        extra_data = json.loads(send_request(f"{server.address}/api/history/{prompt_id}"))[prompt_id]["prompt"][3]
        notices_by_run.append([notice["node"] for notice in extra_data.get("layout_control_notices", [])])
    # The second run is cached. In the third, `is_output_connected` detects the new link, so the sampler runs again.
    assert notices_by_run == [[sampler_id], [], [sampler_id]]


@pytest.mark.parametrize("phrases", [("dog", "cat"), ("cat", "dog")])
def test_editor_keeps_warning_of_one_item_in_layout_list(server, phrases):
    """Only the layout with the cat differs from the base layout of the edit."""
    table = "image,phrase,x0,y0,x1,y1\n" + "\n".join(f"{phrase}.png,{phrase},0.1,0.1,0.5,0.5" for phrase in phrases)
    base_region = {"phrase": "dog", "box": [0.1, 0.1, 0.5, 0.5]}
    edit = {"version": 2, "regions": [base_region | {"phrase": "wolf"}], "extra": {"start_from": [base_region]}}
    editor_inputs = {"width": 64, "height": 64, "layout": json.dumps(edit), "start_from": ["import", 2]}
    workflow = {
        "import": {"class_type": "LayoutControlImport", "inputs": {"text": table, "index": -1}},
        "editor": {"class_type": "LayoutControlEditor", "inputs": editor_inputs},
        "export": {"class_type": "LayoutControlExport", "inputs": {"layout": ["editor", 0]}},
    }
    warnings = run_workflow(server, workflow)["editor"]["layout_control_notices"]
    (change_warning,) = (warning for warning in warnings if "'wolf'" in warning)
    (rename_warning,) = (warning for warning in warnings if "'cat'" in warning)
    assert len(warnings) == 2 and "`start_from`" in change_warning and "changed" in change_warning
    assert "'dog'" in rename_warning


def test_entrypoint_rejects_unsupported_comfyui_version(monkeypatch):
    monkeypatch.setattr(comfyui_version, "__version__", "0.16.4")
    with pytest.raises(RuntimeError, match=r"ComfyUI 0\.30 or later"):
        asyncio.run(layout_control.comfy_entrypoint())


@pytest.mark.slow
def test_server_memory_is_constant_over_200_prompts(tmp_path):
    """`--cache-classic` caches only the last prompt. By default, ComfyUI caches results while memory is available."""
    prepare_base_directory(tmp_path)
    rng = random.Random(0)
    workflow = create_toy_workflow("layoutdiffuse_with_boxdiff", steps=1, width=128, height=128)
    pending_prompt_ids, rss_mebibytes = [], []
    with run_server(tmp_path, flags=["--cache-classic"]) as (address, process_id):

        def record_memory_after_next_prompt():
            wait_for_outputs(address, pending_prompt_ids.pop(0))
            rss_mebibytes.append(psutil.Process(process_id).memory_info().rss / 2**20)

        for index in range(200):
            box = [rng.uniform(0, 0.4), rng.uniform(0, 0.4), rng.uniform(0.6, 1), rng.uniform(0.6, 1)]
            set_inputs(workflow, layout=create_layout_json(box), method=("paper", "fast", "strict")[index % 3])
            pending_prompt_ids.append(queue_prompt(address, workflow))
            # Keep one prompt queued, so that the server does not idle between polls.
            if len(pending_prompt_ids) > 1:
                record_memory_after_next_prompt()
        record_memory_after_next_prompt()
    assert np.median(rss_mebibytes[-30:]) - np.median(rss_mebibytes[20:50]) < 20
    assert "memory leak" not in (tmp_path / "server.log").read_text()


def test_queue_layouts_calls_no_deprecated_route(server):
    run_workflow(server, create_toy_workflow("small_model", steps=1))
    log = (server.base_directory / "server.log").read_text()
    assert "Prompt executed" in log
    assert not re.search(r"DEPRECATION WARNING\] \w+ /(prompt|history|system_stats)", log)
