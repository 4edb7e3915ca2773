"""ComfyUI's elements, and the box prompts of Ideogram, FLUX 3 and MOSS-Image."""

import json

import pytest
from helpers.annotation_files import import_layout, run_import
from helpers.messages import raises_layout_error
from layout_control.layout.formats.named.comfyui_boxes import layout_to_bounding_boxes
from layout_control.layout.formats.named.comfyui_elements import layout_to_elements
from layout_control.layout.regions import Box, Layout, Region

SIGN = Region("Chalk capitals.", Box(0.25, 0.125, 0.75, 0.375), text="FRESH PLUMS")
BASKET = Region("a basket", Box(0.25, 0.5, 0.75, 0.875))
ELEMENTS = [
    {"type": "text", "bbox": [125, 250, 375, 750], "text": "FRESH PLUMS", "desc": "Chalk capitals."},
    {"type": "obj", "bbox": [500, 250, 875, 750], "desc": "a basket"},
]
MOSS_PROMPT = {
    "summary": {"caption": "a stall"},
    "items": [
        {"label": "text", "caption": "Chalk capitals.", "text": "FRESH PLUMS", "bbox": [-192, -192, -64, 192]},
        {"label": "object", "caption": "a basket", "bbox": [0, -192, 192, 192]},
    ],
    "bbox_coord_space": "abs_centralized",
    "bbox_format": "yxyx",
}


def create_elements(*boxes):
    return [{"type": "obj", "bbox": box, "desc": "dog"} for box in boxes]


def test_elements_round_trip_lettering():
    result = run_import(ELEMENTS)
    assert (result.images[0].layout, result.warnings) == (Layout((SIGN, BASKET)), [])
    assert layout_to_elements(result.images[0].layout, 512, 512) == ELEMENTS


def test_text_element_without_description_keeps_lettering():
    assert import_layout(ELEMENTS[0] | {"desc": ""}).regions == (Region("text", SIGN.shape, text="FRESH PLUMS"),)


def test_long_description_becomes_prompt():
    description = "a very long description " * 50 + "of a basket"
    (region,) = import_layout([ELEMENTS[1] | {"desc": description}])
    assert (region.phrase, region.prompt) == (" ".join(["a very long description"] * 3), description)


def test_editor_state_keeps_metadata():
    box = {"x": 100, "y": 100, "width": 200, "height": 200}
    metadata = {"type": "text", "text": "FRESH PLUMS", "desc": "Chalk capitals.", "palette": []}
    assert import_layout([box | {"metadata": metadata}], width=400, height=800).regions == (SIGN,)


def test_ideogram_prompt_builds_caption_and_reports_palette():
    document = {
        "high_level_description": "A market stall",
        "style_description": {
            "aesthetics": "rustic",
            "lighting": "",
            "medium": "photograph",
            "color_palette": ["#FFF"],
        },
        "compositional_deconstruction": {"background": "A brick wall.", "elements": [*ELEMENTS, {"desc": "mist"}]},
    }
    result = run_import(document)
    assert result.images[0].layout == Layout((SIGN, BASKET), "A market stall. A brick wall. rustic, photograph")
    left_out, unread = result.warnings
    assert (left_out.fields["reason"].code, unread.fields["keys"]) == ("element_without_box", "'color_palette'")


@pytest.mark.parametrize(
    ("boxes", "expected_depths"),
    [
        ([[0, 0, 600, 600], [400, 400, 900, 900]], [2, 1]),
        ([[0, 0, 1000, 1000], [400, 400, 600, 600]], [2, 1]),
        ([[0, 0, 500, 1000], [500, 0, 1000, 1000]], [None, None]),
        ([[0, 0, 334, 1000], [332, 0, 1000, 1000]], [None, None]),
        ([[0, 0, 1000, 1000], [500, 0, 501, 1000]], [2, 1]),
        ([[100, 400, 250, 600], [150, 300, 1000, 700]], [None, None]),
    ],
    ids=["overlapping", "nested", "adjacent", "rounded outward", "thin", "part before its object"],
)
def test_element_order_becomes_depth_only_if_it_stacks(boxes, expected_depths):
    assert [region.depth for region in import_layout(create_elements(*boxes))] == expected_depths


def test_elements_export_sorts_back_to_front():
    depths = {"front": -1, "unstacked": None, "back": 5, "middle": 0}
    layout = Layout(tuple(Region(phrase, BASKET.shape, depth=depth) for phrase, depth in depths.items()))
    elements = layout_to_elements(layout, 512, 512)
    assert [element["desc"] for element in elements] == ["back", "unstacked", "middle", "front"]


@pytest.mark.parametrize(("start", "end", "expected"), [(0.5, 0.5002, (500, 501)), (0.9998, 1, (999, 1000))])
def test_elements_export_gives_thin_box_an_area(start, end, expected):
    (element,) = layout_to_elements(Layout((Region("wire", Box(start, 0, end, 1)),)), 512, 512)
    assert element["bbox"] == [0, expected[0], 1000, expected[1]]


@pytest.mark.parametrize(
    ("id_prefix", "sign_description"),
    [("obj", 'Chalk capitals. "FRESH PLUMS"'), ("box", 'the text "FRESH PLUMS", Chalk capitals.')],
)
def test_flux_prompt_keeps_caption_and_lettering(id_prefix, sign_description):
    rows = [
        {"id": f"{id_prefix}_1", "bbox": ELEMENTS[0]["bbox"], "desc": sign_description},
        {"id": f"{id_prefix}_2", "bbox": ELEMENTS[1]["bbox"], "desc": "a basket"},
    ]
    result = run_import(f"A stall, [1] dawn, with <{id_prefix}_2> {json.dumps(rows)}\n")
    assert result.images[0].layout == Layout((SIGN, BASKET), "A stall, [1] dawn, with a basket")
    assert result.warnings == []


@pytest.mark.parametrize(
    ("row_id", "description", "expected"),
    [
        ("obj_1", 'a "rustic" slate "say "hi""', ('a "rustic" slate', 'say "hi"')),
        ("obj_1", 'a "rustic" slate "12" PIE"', ('a "rustic" slate', '12" PIE')),
        ("obj_1", 'a board, 12" x 14"', ('a board, 12" x 14"', "")),
        ("obj_1", '"OPEN"', ("text", "OPEN")),
        ("obj_1", 'a blank ""', ('a blank ""', "")),
        ("obj_1", 'the text "A", above "B"', ('the text "A", above', "B")),
        ("box_1", 'the text "A", above "B"', ('above "B"', "A")),
    ],
)
def test_flux_prompt_without_caption_splits_lettering(row_id, description, expected):
    (region,) = import_layout([{"id": row_id, "bbox": [0, 0, 500, 500], "desc": description}])
    assert (region.phrase, region.text) == expected


def test_bounding_boxes_cover_a_pixel_inside_the_image():
    (box,) = layout_to_bounding_boxes(Layout((Region("speck", Box(0.9999, 0, 1, 0.0001)),)), 64, 32)
    assert [box[key] for key in ("x", "y", "width", "height", "label")] == [63, 0, 1, 1, "speck"]


@pytest.mark.parametrize("box_format", ["yxyx", " YXYX "])
def test_moss_prompt_is_measured_from_center(box_format):
    result = run_import(MOSS_PROMPT | {"bbox_format": box_format}, width=768, height=512)
    assert (result.images[0].layout, result.warnings) == (Layout((SIGN, BASKET), "a stall"), [])


def test_moss_prompt_requires_size_and_known_coordinate_space():
    with raises_layout_error("unknown_canvas_size", needs="canvas"):
        run_import(MOSS_PROMPT)
    with raises_layout_error("unsupported_geometry_key", key="bbox_coord_space"):
        run_import(MOSS_PROMPT | {"bbox_coord_space": "relative"}, width=768, height=512)


def test_flux_prompt_in_code_fence_keeps_its_caption():
    prompt = 'A fox at dawn. [{"id": "obj_1", "bbox": [0, 0, 500, 500], "desc": "a fox"}]'
    assert import_layout(f"```text\r\n{prompt}\r\n```\r\n") == import_layout(prompt)
    assert import_layout(prompt).caption == "A fox at dawn."
