"""Layout Import, Layout Export, and the nodes that convert boxes, masks and SEGS."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.annotation_files import (
    DOG_FRACTIONS,
    DOG_XYWH,
    SCENE_FORMATS,
    SCENE_INPUTS,
    SCENE_REGIONS,
    SIZE,
    assert_matches_scene,
    create_coco,
    create_partly_invalid_coco,
    run_import,
    serialize_document,
)
from helpers.layouts import DATA, create_random_layout
from helpers.messages import raises_layout_error
from layout_control.layout.geometry.rasterization import get_bounding_box, rasterize_shape
from layout_control.layout.regions import Box, Layout, Region
from layout_control.nodes.layout_export import LayoutControlExport
from layout_control.nodes.layout_import import LayoutControlImport

from tools.comfyui.in_process import call_node


def execute_import(document, **inputs):
    """Return the node's `NodeOutput`, which includes its `ui`."""
    return LayoutControlImport.execute(text=serialize_document(document), **inputs)


def convert_boxes(boxes, phrases="", **inputs):
    return call_node("LayoutControlFromBoxes", boxes=boxes, phrases=phrases, **inputs)


@pytest.mark.parametrize("case", json.loads((DATA / "imports.json").read_text()), ids=lambda case: case["case"])
def test_import_node_matches_recorded_case(case):
    layout = execute_import(case["text"], **case["inputs"])[0]
    assert [(region.phrase, list(region.shape.corners)) for region in layout] == [
        (region["phrase"], pytest.approx(region["box"])) for region in case["regions"]
    ]


@pytest.mark.parametrize("file_name", SCENE_FORMATS)
def test_import_node_outputs_layout_and_format(file_name):
    inputs = {} if file_name == "scene_llm.txt" else SCENE_INPUTS
    layout, format_name, *_ = call_node("LayoutControlImport", text=(DATA / file_name).read_text(), **inputs)
    assert_matches_scene(layout)
    assert format_name == SCENE_FORMATS[file_name]


@pytest.mark.parametrize(
    "inputs", [{}, {"width": 1024, "height": 1024}, {"polygons_as_boxes": True, "coordinates": "x0 y0 x1 y1"}]
)
def test_import_node_applies_options_and_shows_report_and_warnings(inputs):
    triangle = {"bbox": DOG_XYWH, "segmentation": [[100, 200, 300, 200, 300, 400]]}
    document = create_coco(triangle, {"bbox": DOG_XYWH, "iscrowd": 1})
    output, expected = execute_import(document, **inputs), run_import(document, **inputs)
    assert output[0] == expected.images[0].layout
    assert output.ui["text"] == [expected.report]
    assert output.ui["layout_control_notices"] == list(map(str, expected.warnings)) != []


def test_import_node_outputs_lists_and_reports_left_out_image():
    document = create_partly_invalid_coco()
    output = execute_import(document, index=-1)
    dog, room = Layout((Region("dog", Box(*DOG_FRACTIONS)),)), Layout((), "an empty room")
    assert output.args == (dog, "COCO", [dog, room], [768, 100], [512, 200], ["", "an empty room"], ["a.jpg", "c.jpg"])
    (error,) = run_import(document, index=-1).errors
    assert output.ui["left_out"] == [str(error)]
    (notice,) = output.ui["layout_control_notices"]
    assert str(error) in notice
    assert execute_import(document).ui["text"][0].splitlines()[0] == "COCO: 1 region, at index 0 of 3 images"
    assert execute_import(document, index=2).args[2:] == ([room], [100], [200], ["an empty room"], ["c.jpg"])


@pytest.mark.parametrize(
    ("size", "megapixels", "expected_size"),
    [
        ((4032, 3024), 0, (4032, 3024)),
        ((4032, 3024), 0.25, (592, 448)),
        ((480, 640), 1, (880, 1184)),
        ((60000, 10), 0.25, (16384, 16)),
    ],
)
def test_import_node_megapixels_scales_size_but_not_layout(size, megapixels, expected_size):
    document = create_coco({"bbox": [1, 1, 8, 8]}, images=[{"id": 1, "width": size[0], "height": size[1]}])
    layout, _, _, (width,), (height,), _, _ = execute_import(document, megapixels=megapixels).args
    assert (width, height) == expected_size
    assert layout == execute_import(document)[0]


def test_import_node_rejects_blank_text():
    with raises_layout_error("empty_import_text"):
        execute_import(" \n")


def test_import_node_reads_only_utf8_files_in_input_directory(base_directory):
    (base_directory / "input").mkdir(exist_ok=True)
    for name, encoding in (("input/scene.csv", "utf-8-sig"), ("input/utf16.csv", "utf-16"), ("outside.csv", "utf-8")):
        (base_directory / name).write_text((DATA / "scene.csv").read_text(), encoding=encoding)
    assert_matches_scene(execute_import("", file="scene.csv")[0])
    with raises_layout_error("invalid_text_encoding", file_name="utf16.csv"):
        execute_import("", file="utf16.csv")
    for name in ("../outside.csv", str(base_directory / "outside.csv")):
        with raises_layout_error("path_outside_directory"):
            execute_import("", file=name)


def test_export_then_import_preserves_random_layouts():
    rng = random.Random(0)
    for _ in range(60):
        layout = create_random_layout(rng)
        layout_json, coco_json, *_ = call_node("LayoutControlExport", layout=layout, width=320, height=200)
        assert execute_import(layout_json)[0] == layout
        for expected, actual in zip(layout, execute_import(coco_json)[0], strict=True):
            assert actual.phrase == expected.phrase
            assert np.allclose(
                get_bounding_box(expected.shape, 200, 320).corners,
                get_bounding_box(actual.shape, 200, 320).corners,
                atol=1e-5,
            )


def test_export_node_writes_version_2_fields():
    text = (DATA / "scene_version_2.json").read_text(encoding="utf-8")
    assert json.loads(call_node("LayoutControlExport", layout=execute_import(text)[0])[0]) == json.loads(text) | {
        "version": 3
    }


def export_coco(*phrases, **inputs):
    layout = Layout(tuple(Region(phrase, Box(*DOG_FRACTIONS)) for phrase in phrases))
    return json.loads(call_node("LayoutControlExport", layout=layout, **inputs)[1])


def test_coco_export_ids_are_consistent_across_exports():
    first, second = export_coco("dog", "cat", file_name="a.png"), export_coco("kite", "cat", file_name="b.png")
    categories = {(category["id"], category["name"]) for category in first["categories"] + second["categories"]}
    assert len(categories) == len(dict(categories)) == 3
    assert first["images"][0]["id"] != second["images"][0]["id"]


@pytest.mark.parametrize(
    ("file_name", "expected_names", "warning_count"),
    [("", [None, None], 0), ("a.png\nb.png", ["a.png", "b.png"], 0), ("picture.png", [None, None], 1)],
)
def test_coco_export_lists_each_image_of_batch(file_name, expected_names, warning_count):
    output = LayoutControlExport.execute(STALL_LAYOUT, file_name=file_name, image=torch.zeros(2, 8, 16, 3))
    document = json.loads(output[1])
    assert [image.get("file_name") for image in document["images"]] == expected_names
    assert [image.layout for image in run_import(document, index=-1).images] == [STALL_LAYOUT] * 2
    assert len(output.ui["layout_control_notices"]) == warning_count


def test_coco_export_uses_image_size_and_class_names():
    (annotation,) = export_coco("dog", image=torch.zeros(1, 512, 768, 3), class_names="cat\ndog")["annotations"]
    assert annotation["category_id"] == 2
    assert annotation["bbox"] == DOG_XYWH


def test_from_boxes_reads_outputs_of_create_bounding_boxes():
    editor_state = []
    for region in SCENE_REGIONS:
        x0, y0, x1, y1 = region["box"]
        box = {"x": x0 * 768, "y": y0 * 512, "width": (x1 - x0) * 768, "height": (y1 - y0) * 512}
        editor_state.append(box | {"metadata": {"desc": region["phrase"]}})
    _, boxes, elements = call_node("CreateBoundingBoxes", **SIZE, editor_state=editor_state)
    assert_matches_scene(convert_boxes(elements))
    assert_matches_scene(convert_boxes(boxes, SCENE_INPUTS["class_names"], **SIZE))


STALL_LAYOUT = Layout(
    (
        Region('a "rustic" slate', Box(0.25, 0.125, 0.75, 0.375), text="FRESH PLUMS"),
        Region("a basket", Box(0.125, 0.5, 0.75, 0.875)),
    ),
    "a market stall, at dawn",
)


def test_import_and_from_boxes_apply_units():
    elements, inputs = [{"type": "obj", "desc": "dog", "bbox": [192, 96, 480, 336]}], {"units": "pixels", **SIZE}
    expected = Layout((Region("dog", Box(*DOG_FRACTIONS)),))
    assert execute_import(elements, **inputs)[0] == convert_boxes(elements, **inputs) == expected


def test_from_boxes_reads_detector_outputs():
    assert_matches_scene(convert_boxes([json.loads((DATA / "scene_florence.json").read_text())], **SIZE))
    detection = {"x": 0, "y": 0, "width": 384, "height": 512, "label": "dog", "score": 0.9}
    assert convert_boxes(detection, **SIZE).regions == (Region("dog", Box(0, 0, 0.5, 1)),)
    assert convert_boxes([[], [detection]], **SIZE) == Layout()
    assert convert_boxes([[]], **SIZE) == Layout()


def test_from_boxes_requests_phrases_for_unlabeled_boxes():
    with raises_layout_error("boxes_require_phrases", needs="names") as raised:
        convert_boxes({"x": 0, "y": 0, "width": 384, "height": 512}, **SIZE)
    assert raised.value.fields["cause"].code == "missing_box_label"


@pytest.fixture
def masks():
    masks = torch.zeros(2, 20, 40)
    masks[0, :10, :10] = masks[1, 5:15, 20:30] = 1
    return masks


def test_from_masks_creates_one_region_per_mask(masks):
    layout = call_node("LayoutControlFromMasks", masks=masks, phrases="cat\r\n\r\ndog\n")
    assert [region.phrase for region in layout] == ["cat", "dog"]
    assert (rasterize_shape(layout[1].shape, 20, 40) == masks[1].numpy()).all()
    with raises_layout_error("mask_phrase_count_mismatch", mask_count=2, phrase_count=1):
        call_node("LayoutControlFromMasks", masks=masks, phrases="cat")


def test_from_segs_uses_mask_or_box(masks):
    segment = SimpleNamespace(
        cropped_mask=masks[1, 2:18, 15:35].numpy(), crop_region=[15, 2, 35, 18], bbox=[20, 5, 30, 15], label="dog"
    )
    segs = ((20, 40), [segment])
    expected = call_node("LayoutControlFromMasks", masks=masks[1:], phrases="dog")
    assert call_node("LayoutControlFromSEGS", segs=segs) == expected
    assert call_node("LayoutControlFromSEGS", segs=segs, as_boxes=True)[0].shape == Box(0.5, 0.25, 0.75, 0.75)
