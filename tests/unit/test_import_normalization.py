"""Normalization of annotations: the user's options take precedence, then the file, then the format's convention."""

import base64
import io
import json
import random

import globox
import numpy as np
import pytest
from helpers.annotation_files import (
    CORRUPTION_FRAGMENTS,
    DOG_FRACTIONS,
    DOG_XYWH,
    DOG_XYXY,
    SIZE,
    corrupt_text,
    create_coco,
    create_partly_invalid_coco,
    import_layout,
    raises_located_error,
    run_import,
    serialize_document,
)
from helpers.messages import raises_layout_error
from layout_control.layout.errors import AmbiguousInputError, LayoutError
from layout_control.layout.formats import (
    ImportOptions,
    batch_import,
    extract_annotations,
    normalize_annotations,
    read_layout,
)
from layout_control.layout.formats.coordinates import CENTER_AND_SIZE, CORNER_AND_SIZE, CORNERS
from layout_control.layout.geometry.rasterization import get_bounding_box, rasterize_shape
from layout_control.layout.regions import Box, Layout, Region, Scribble
from PIL import Image

CORNER_INPUTS = {**SIZE, "coordinates": CORNERS}
DOG_CORNER_FIELDS = dict(zip(("xmin", "ymin", "xmax", "ymax"), DOG_XYXY, strict=True))
DOG_CENTER_FIELDS = {"x": 216, "y": 336, "width": 240, "height": 288}
DOG_RECORD = {"label": "dog", **DOG_CORNER_FIELDS}
INVALID_VALUES = [None, True, 0, -1, 2.5, 10**400, "", "x", "\ud800", [], {}, [[]], [None], [{}], {"x": 1}]


def assert_is_single_dog(layout):
    (region,) = layout
    assert region.phrase == "dog"
    assert get_bounding_box(region.shape, 512, 768).corners == pytest.approx(DOG_FRACTIONS, abs=0.003)


def create_cvat(shapes):
    image = f'<image id="0" name="a.jpg" width="768" height="512">{shapes}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>{image}</annotations>'


def create_labelme(*shapes):
    return {"imageWidth": 768, "imageHeight": 512, "shapes": list(shapes)}


def create_label_studio_result(**value):
    return {"original_width": 768, "original_height": 512, "value": {"rectanglelabels": ["dog"], **value}}


def create_label_studio_export(**value):
    results = [{"value": {"choices": ["day"]}}, create_label_studio_result(**value)]
    return [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}]


# Documents and inputs that all describe one dog at `DOG_FRACTIONS`.
DOG_CASES = [
    (create_coco({"bbox": DOG_XYXY}), CORNER_INPUTS),
    (create_coco({"bbox": [48, 96, 120, 144]}), {"width": 384, "height": 256}),
    (create_coco({"bbox": DOG_XYWH}, {"bbox": [0, 0, 700, 500], "iscrowd": 1}), {}),
    (create_coco({"bbox": DOG_XYWH, "segmentation": [[100, 200, 300, 200, 300, 400]]}), {"polygons_as_boxes": True}),
    (create_coco({"segmentation": [96, 192, 336, 192, 336, 480]}), {}),
    ("[('dog', [96, 192, 240, 288])]", SIZE),
    ([{"type": "obj", "desc": "dog", "bbox": DOG_XYXY}], CORNER_INPUTS),
    ([{"box_2d": [0.375, 0.125, 0.9375, 0.4375], "label": "dog"}], {}),
    ([{"box_2d": [375, 125, 937.5, 437.5], "label": "dog"}], {**SIZE, "coordinates": "y0 x0 y1 x1"}),
    ({"regions": [{"phrase": "dog", "box": DOG_XYWH}]}, {**SIZE, "coordinates": "x y width height"}),
    ({"regions": [{"phrase": "dog", "x": 96, "y": 192, "width": 240, "height": 288}]}, SIZE),
    ({"image": SIZE, "predictions": [{**DOG_CENTER_FIELDS, "class": "dog", "confidence": 0.9, "class_id": 3}]}, {}),
    (
        [{"image": "a.jpg", "annotations": [{"label": "dog", "coordinates": DOG_CENTER_FIELDS}]}],
        SIZE | {"coordinates": CENTER_AND_SIZE},
    ),
    ({"image_size": [768, 512], "format": "xywh", "boxes": [DOG_XYWH], "labels": ["dog"]}, {}),
    ({"canvas": "768x512", "order": "[y0, x0, y1, x1]", "objects": {"dog": [192, 96, 480, 336]}}, {}),
    (
        {"file_name": "a.jpg", "objects": {"bbox": [DOG_XYXY], "categories": [1]}},
        {**CORNER_INPUTS, "class_names": "cat\ndog"},
    ),
    (
        [{"image_id": 7, "category_id": 1, "bbox": DOG_XYXY, "score": 1}],
        {**CORNER_INPUTS, "class_names": "['cat', 'dog']"},
    ),
    ([{"name": "dog", "class": 16, "box": {"x1": 96, "y1": 192, "x2": 336, "y2": 480}}], SIZE),
    ([{"label": "dog", "x": "12.5%", "y": "37.5%", "w": "31.25%", "h": "56.25%"}], {}),
    ([{"label": "dog", "bbox": [[96, 192], [336, 480]]}], CORNER_INPUTS),
    ([{"objects": []}, {"objects": [DOG_RECORD]}], {**SIZE, "index": 1}),
    ({"a.jpg": [], "b.jpg": [DOG_RECORD]}, {**SIZE, "index": 1}),
    ([["dog", *DOG_XYXY]], CORNER_INPUTS),
    ([{"label": "cat", "boxes": []}, {"label": "dog", "boxes": [DOG_XYXY]}], CORNER_INPUTS),
    ({"bboxes": [], "objects": [DOG_RECORD]}, SIZE),
    ({"name": "a.jpg", "boxes": [DOG_XYXY]}, {**CORNER_INPUTS, "class_names": "dog"}),
    ({"units": "percent", "objects": [{"label": "dog", "x": 12.5, "y": 37.5, "w": 31.25, "h": 56.25}]}, SIZE),
    ([{"label": "dog", "bbox": [125, 375, 437.5, 937.5], "bbox_format": "xyxy", "unit": "0-1000"}], SIZE),
    ([{"name": "a.jpg", "labels": [{"category": "dog", "box2d": DOG_CORNER_FIELDS}]}], SIZE),
    ("| Object | Box (x, y, w, h) |\n|-|-|\n| dog | (96, 192, 240, 288) |\n**Note:** it is on (768, 512).", SIZE),
    ("1 0.28125 0.65625 0.3125 0.5625", {"class_names": "cat, dog"}),
    ("1 0.28125 0.65625 0.3125 0.5625 0.9", {"class_names": "0 cat\n1 dog"}),
    (f'{{"objects": []}}\n{{"objects": [["dog", {DOG_XYXY}]]}}\n', {**CORNER_INPUTS, "index": 1}),
    ("ymin,xmin,ymax,xmax,label\n192,96,480,336,dog", {**SIZE, "coordinates": "y0 x0 y1 x1"}),
    ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_width,image_height\ndog,96,192,240,288,768,512", {}),
    ("shot,label,x_pct,y_pct,w_pct,h_pct\na.png,cat,1,1,9,9\nb.png,dog,12.5,37.5,31.25,56.25", {"index": 1}),
    ("class,x0,y0,x1,y1\n1,96,192,336,480", {**SIZE, "class_names": "0: cat\n1: dog"}),
    (
        "| Object | Bounding box |\n|--|--|\n| `dog` | [96, 192, 336, 480] |\n\nIt is on the left, as asked.",
        CORNER_INPUTS,
    ),
    ("Here are 3 boxes on a 768 x 512 canvas:\n1. **dog**: (96, 192), (336, 480) - on the grass", CORNER_INPUTS),
    ("The columns are x, y, width, height:\n* dog: x=96, y=192, width=240, height=288", SIZE),
    ("dog: 96, 192, 336, 480", CORNER_INPUTS),
    ("0 216 336 240 288", {**SIZE, "coordinates": CENTER_AND_SIZE, "class_names": "dog"}),
    ("0 0.28125 0.65625 0.3125 0.5625 0.2 0.5 0.3 0.5", {"class_names": "kpt_shape: [2, 2]\nnames: [dog]"}),
    ("0 0.28125 0.65625 0.3125 0.5625 0.2 0.5 2 0 0 0", {"class_names": "path: x\nnames:\n- dog"}),
    (create_cvat('<tag label="day"/><box label="dog" xtl="96" ytl="192" xbr="336" ybr="480" occluded="0"/>'), {}),
    (create_cvat('<box label="dog" xtl="72" ytl="216" xbr="360" ybr="456" rotation="90"/>'), {}),
    (create_cvat('<ellipse label="dog" cx="216" cy="336" rx="120" ry="144"/>'), {}),
    (create_cvat('<mask label="dog" left="96" top="192" width="240" height="288" rle="0, 69120"/>'), {}),
    ("Sure:\n```xml\n" + create_cvat('<polygon label="dog" points="96,192;336,192;336,480"/>') + "\n```", {}),
    (
        "<annotations><meta><original_size><width>768</width><height>512</height></original_size></meta>"
        '<track label="dog"><box frame="3" outside="0" xtl="96" ytl="192" xbr="336" ybr="480"/>'
        '<box frame="4" outside="1" xtl="1" ytl="1" xbr="9" ybr="9"/></track></annotations>',
        {},
    ),
    (create_label_studio_export(x=43.75, y=37.5, width=37.5, height=46.875, rotation=90), {}),
    (create_label_studio_export(points=[[12.5, 37.5], [43.75, 37.5], [43.75, 93.75]]), {}),
    (
        [
            {"image": "a.jpg"},
            {"label": [create_label_studio_result(x=12.5, y=37.5, width=31.25, height=56.25)]},
        ],
        {"index": 1},
    ),
]


@pytest.mark.parametrize(("document", "inputs"), DOG_CASES, ids=lambda value: str(value)[:40])
def test_import_normalizes_each_variant_to_the_same_box(document, inputs):
    assert_is_single_dog(import_layout(document, **inputs))


@pytest.mark.parametrize(
    ("document", "inputs", "code", "needs"),
    [
        ([{"label": "dog", "type": "animal", "bbox": DOG_XYXY}], SIZE, "unknown_coordinate_order", "order"),
        ([{"label": "dog", "coordinates": DOG_CENTER_FIELDS}], SIZE, "unknown_coordinate_order", "order"),
        ("0 216 336 240 288", {**SIZE, "class_names": "dog"}, "unknown_coordinate_order", "order"),
        (f"[('dog', {DOG_FRACTIONS})]", {}, "unknown_coordinate_order", "order"),
        (create_coco({"bbox": DOG_XYWH}, images=[{"id": 1}]), {}, "unknown_canvas_size", "canvas"),
        ([DOG_RECORD], {}, "unknown_canvas_size", "canvas"),
        ("class,x0,y0,x1,y1\n16,0,0,1,1", {}, "unnamed_class_id", "names"),
        ([[DOG_XYXY]], CORNER_INPUTS, "missing_box_label", "names"),
        ([[DOG_XYXY]], {**CORNER_INPUTS, "class_names": "dog\ncat"}, "name_count_mismatch", "names"),
        ("1 0.5 0.5 0.2 0.2", {"class_names": "names: {0: cat, 2: dog}"}, "unnamed_class_id", "names"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_ambiguous_input_error_names_the_required_option(document, inputs, code, needs):
    with raises_layout_error(code, needs=needs) as raised:
        run_import(document, **inputs)
    assert isinstance(raised.value, AmbiguousInputError)


@pytest.mark.parametrize(
    ("document", "code", "locations", "fields"),
    [
        ([{"label": "dog", "x": 96, "y": 192, "width": 0.3, "height": 0.5}], "degenerate_boxes", [], SIZE),
        ("label,x (px),y (px),w (px),h (px)\ndog,0.1,0.3,0.3,0.5", "degenerate_boxes", [], SIZE),
        ("label,x (%),y (%),w (%),h (%)\ndog,0.1,0.3,0.3,0.5", "degenerate_boxes", [], SIZE),
        ("label,x,y,w,h\ndog,10%,30,30%,50%", "mixed_box_units", ["Line 2"], {}),
        ("label,x,y,w,h\ndog,0.1,0.1,0.5,0.5\ncat,0.1,,,", "cell_not_numeric", ["Line 3"], {}),
        (
            "label,x,y,w,h\ndog,0.1,0.1,0.5,0.5\nand now a cat\ncat,0.1,0.1,0.5,0.5",
            "incomplete_table_row",
            ["Line 3"],
            {},
        ),
        ("dog,96,1o2,336,480\ncat,1,2,30,40", "invalid_region_line", ["Line 1"], {}),
        ("- dog: [96, 192, 336, 480]\n- cat: somewhere on the right", "invalid_region_line", ["Line 2"], {}),
        ([DOG_RECORD, {"label": "cat"}], "record_without_box", ["Region 2 ('cat')"], {"keys": ["label"]}),
        ([DOG_RECORD | {"parts": [DOG_RECORD | {"label": "tail"}]}], "nested_boxes", [], {"key": "parts"}),
        (
            {"front": [DOG_RECORD], "back": [DOG_RECORD | {"label": "cat"}]},
            "multiple_box_lists",
            [],
            {"first_key": "front", "second_key": "back"},
        ),
        (f'Two:\n{DOG_RECORD}\n{{"label": "cat"}}', "record_without_box", ["Region 2 ('cat')"], {}),
        (
            create_cvat('<cuboid label="car"/>'),
            "unsupported_cvat_shape",
            ["Region 1 ('car')"],
            {"shape_type": "cuboid"},
        ),
        (create_cvat("")[:-5], "invalid_xml", [], {}),
        (
            '<!DOCTYPE a [<!ENTITY b "dog">]>\n<annotation><object><name>&b;</name></object></annotation>',
            "invalid_xml",
            [],
            {},
        ),
        (create_coco(images=[{"id": 1}, {"id": 1}]), "duplicate_coco_image_id", [], {"image_id": "1"}),
        (
            create_labelme({"label": "dog", "shape_type": "mask", "points": [[0, 0]], "mask": "AAAA"}),
            "invalid_labelme_mask",
            ["Region 1 ('dog')"],
            {"value": "AAAA"},
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_import_rejects_implausible_input(document, code, locations, fields):
    with raises_located_error(code, locations, **fields):
        run_import(document, **SIZE)


def test_report_lists_assumptions():
    assert run_import("[('dog', [64, 192, 160, 288])]").report.splitlines() == [
        "LLM-grounded Diffusion: 1 region",
        "Order: x y width height, as is usual in this format.",
        "Units: pixels on 512 x 512, as is usual in this format.",
    ]
    assert "Line 1 is not a region: 'kite'" in run_import("kite\nlabel,x,y,w,h\ndog,0,0,1,1").report


def test_import_warns_of_left_out_region_and_overridden_canvas():
    document = create_coco({"bbox": DOG_XYWH}, {"bbox": DOG_XYWH, "iscrowd": 1})
    crowd, canvas = run_import(document, width=1024, height=1024).warnings
    assert (crowd.code, crowd.fields["reason"].code) == ("region_left_out", "crowd_annotation")
    assert crowd.locations == ("Region 2 ('dog')",)
    assert canvas.code == "canvas_overridden"
    assert canvas.fields == {"width": 1024, "height": 1024, "file_width": 768, "file_height": 512}


def test_import_warns_of_overridden_order():
    (warning,) = run_import([{"label": "dog", **DOG_CENTER_FIELDS}], **SIZE, coordinates=CENTER_AND_SIZE).warnings
    assert warning.code == "order_overridden"
    assert warning.fields == {"order": CENTER_AND_SIZE, "file_order": CORNER_AND_SIZE}


def test_import_warns_of_row_outside_json():
    (warning,) = run_import(f"{[DOG_RECORD]}\ncat, 1, 2, 30, 40", **SIZE).warnings
    assert (warning.code, warning.fields) == ("line_outside_json", {"line": "cat, 1, 2, 30, 40"})


def test_fallback_size_does_not_override_file_size():
    text = json.dumps(create_coco({"bbox": DOG_XYWH}))
    assert_is_single_dog(read_layout(text, ImportOptions(width=512, height=512)).layout)


def test_skip_empty_boxes_leaves_out_box_with_zero_area():
    (image,) = extract_annotations(create_coco({"bbox": [5, 5, 0, 9]}, {"bbox": DOG_XYWH})).images
    result = normalize_annotations(image, ImportOptions(), skip_empty_boxes=True)
    assert_is_single_dog(result.layout)
    (warning,) = result.warnings
    assert (warning.code, warning.fields["reason"].code) == ("region_left_out", "zero_area_annotation")


def test_labelme_import_handles_masks_groups_and_ignored_labels():
    bitmap, png = np.eye(20, 30, dtype=bool), io.BytesIO()
    Image.fromarray(bitmap).save(png, "PNG")
    grouped = {"label": "dog", "shape_type": "rectangle", "group_id": 0}
    document = create_labelme(
        grouped | {"points": [[96, 192], [150, 480]]},
        {"label": "__ignore__", "points": [[0, 0], [9, 0], [9, 9]]},
        grouped | {"points": [[300, 192], [336, 480]]},
        grouped | {"label": "nose", "shape_type": "point", "points": [[100, 200]]},
        {
            "label": "wire",
            "shape_type": "mask",
            "points": [[5, 7], [34, 26]],
            "mask": base64.b64encode(png.getvalue()).decode(),
        },
    )
    result = run_import(document)
    dog, nose, wire = result.images[0].layout
    assert_is_single_dog([dog])
    assert not rasterize_shape(dog.shape, 512, 768)[300, 200]
    assert isinstance(nose.shape, Scribble)
    assert result.warnings[0].fields["reason"].fields == {"label": "__ignore__"}
    assert wire.shape.bitmap.sum() == 20
    assert (wire.shape.bitmap[7:27, 5:35] == bitmap).all()
    assert import_layout(document, polygons_as_boxes=True)[0].shape == Box(*DOG_FRACTIONS)


def test_batch_import_continues_after_invalid_image():
    result = run_import(create_partly_invalid_coco(), index=-1)
    assert result.images == [
        (Layout((Region("dog", Box(*DOG_FRACTIONS)),)), 768, 512, "", "a.jpg", True),
        (Layout((), "an empty room"), 100, 200, "an empty room", "c.jpg", True),
    ]
    (error,) = result.errors
    assert (error.code, error.locations) == ("empty_box", ("Image at index 1 ('bad.jpg')", "Region 1 ('dog')"))


def test_batch_import_enforces_image_and_mask_limits(monkeypatch):
    with raises_layout_error("limit_exceeded", limit=10_000):
        run_import([[]] * 10_001, index=-1)
    monkeypatch.setattr(batch_import, "MAX_BATCH_MASK_BYTES", 768 * 512 // 8 - 1)
    with raises_layout_error("batch_masks_too_large"):
        run_import(create_coco({"segmentation": [[0, 0, 9, 0, 9, 9]]}), index=-1)


def test_import_matches_files_written_by_globox(tmp_path):
    rng, expected_images = random.Random(0), []
    for index in range(8):
        size = rng.randint(200, 900), rng.randint(200, 900)
        image = globox.Annotation(f"{index}.jpg", size)
        for _ in range(rng.randint(1, 4)):
            (x0, x1), (y0, y1) = (sorted(rng.sample(range(0, side, 3), 2)) for side in size)
            image.add(globox.BoundingBox(label=rng.choice(["dog", "a & b"]), xmin=x0, ymin=y0, xmax=x1, ymax=y1))
        expected_images.append(image)
    dataset = globox.AnnotationSet(expected_images)
    dataset.save_coco(tmp_path / "coco.json", auto_ids=True)
    dataset.save_cvat(tmp_path / "cvat.xml")
    dataset.save_pascal_voc(tmp_path / "voc")
    dataset.save_labelme(tmp_path / "labelme")
    dataset.save_yolo_darknet(tmp_path / "yolo", label_to_id={"dog": 0, "a & b": 1})
    for pattern in ("coco.json", "cvat.xml", "voc/*", "labelme/*", "yolo/*"):
        images = [
            image
            for path in sorted(tmp_path.glob(pattern))
            for image in run_import(path.read_text(), index=-1, class_names="dog\na & b").images
        ]
        for expected, image in zip(expected_images, images, strict=True):
            assert [(region.phrase, region.shape.corners) for region in image.layout] == [
                (box.label, pytest.approx(np.divide(box.ltrb, expected.image_size * 2))) for box in expected.boxes
            ], pattern


def is_rejected(document, inputs):
    """Any exception other than a `LayoutError` with a message that can be formatted fails the test."""
    try:
        run_import(document, **inputs)
    except LayoutError as error:
        assert str(error)
        return True
    return False


def test_import_of_corrupted_text_returns_layout_or_raises_layout_error():
    rng, error_count = random.Random(0), 0
    fragments = [*CORRUPTION_FRAGMENTS, "0", "[", "%", ":"]
    for _ in range(4000):
        document, inputs = rng.choice(DOG_CASES)
        if is_rejected(corrupt_text(serialize_document(document), rng, fragments), inputs):
            error_count += 1
    assert 2000 < error_count < 4000


def test_import_of_wrongly_typed_value_returns_layout_or_raises_layout_error():
    def replace_random_node(value):
        if not value or not isinstance(value, list | dict) or rng.random() < 0.15:
            return rng.choice(INVALID_VALUES)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        modified = value.copy()
        modified[key] = replace_random_node(value[key])
        return modified

    rng, error_count = random.Random(0), 0
    json_cases = [(document, inputs) for document, inputs in DOG_CASES if not isinstance(document, str)]
    for _ in range(4000):
        document, inputs = rng.choice(json_cases)
        if is_rejected(replace_random_node(document), inputs):
            error_count += 1
    assert 2000 < error_count < 4000


@pytest.mark.parametrize(
    ("document", "inputs", "expected_regions", "expected_count"),
    [
        ("dog, 96, 192, 336, 480\ncat, 600, 100, 800, 200", CORNER_INPUTS, "Line 2", 1),
        ("dog, -5, 192, 336, 480", CORNER_INPUTS, "Line 1", 1),
        ("0 0.9 0.5 0.3 0.2", {"class_names": "dog"}, "Line 1", 1),
        (create_coco({"bbox": [96, 400, 240, 115]}), {}, "Region 1 ('dog')", 1),
        (create_coco({"segmentation": [[700, 10, 790, 10, 700, 90]]}), {}, "Region 1 ('dog')", 1),
        ("dog, 0, 0, 800, 90\n" * 22, CORNER_INPUTS, ", ".join(f"Line {n}" for n in range(1, 21)) + " and 2 more", 22),
    ],
)
def test_import_warns_of_clipped_regions(document, inputs, expected_regions, expected_count):
    (warning,) = run_import(document, **inputs).warnings
    assert (warning.code, warning.fields) == ("regions_clipped", {"regions": expected_regions, "count": expected_count})


@pytest.mark.parametrize(
    ("text", "inputs"), [("dog, -0.5, 0, 769, 513", CORNER_INPUTS), ("0 0.834 0.5 0.333 0.2", {"class_names": "dog"})]
)
def test_import_clips_rounding_error_without_warning(text, inputs):
    assert run_import(text, **inputs).warnings == []
