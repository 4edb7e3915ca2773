"""How docs/queue_layouts.py edits a workflow that has a detailer, Layout Fit or Region Mask."""

from docs.queue_layouts import LayoutTask, _bypass_selectors, _set_global_prompt, _set_layout
from tools.comfyui.workflows import find_nodes, load_template


def test_caption_does_not_replace_detailer_text():
    workflow = load_template("detail_regions")
    _set_global_prompt(workflow, "a cat and a dog")
    encoders = find_nodes(workflow, "LayoutControlTextEncode").values()
    assert [node["inputs"]["text"] for node in encoders] == ["a cat and a dog", ""]


def test_region_mask_of_absent_phrase_is_empty():
    size = {"width": ["editor", 1], "height": 64}
    workflow = {"mask": {"class_type": "LayoutControlRegionMask", "inputs": {"phrase": "cat", **size}}}
    _bypass_selectors(workflow, {"cat"})
    assert workflow == {"mask": {"class_type": "SolidMask", "inputs": {"value": 0, **size}}}


def test_layout_size_is_source_size_of_layout_fit():
    size = {"width": 64, "height": 64}
    workflow = {
        "editor": {"class_type": "LayoutControlEditor", "inputs": dict(size)},
        "fit": {"class_type": "LayoutControlFit", "inputs": {"source_width": 64, "source_height": 64, **size}},
        "latent": {"class_type": "EmptyLatentImage", "inputs": dict(size)},
    }
    _set_layout(workflow, LayoutTask("", "", "", {"layout": {}}, {"width": 320, "height": 256}, ()))
    assert workflow["fit"]["inputs"] == {"source_width": 320, "source_height": 256, **size}
    assert workflow["latent"]["inputs"] == size
