"""The dataset reader, on directory structures that annotation tools export."""

import json

import numpy as np
import pytest
from helpers.layouts import DATA
from helpers.messages import raises_layout_error
from layout_control.layout.datasets.image_io import load_rgb_image
from layout_control.layout.datasets.reader import read_dataset, summarize_dataset_warnings
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.regions import Box
from PIL import ExifTags, Image

from tools.paths import ROOT

DATASETS = DATA / "datasets"
CENTER_BOX, CORNER_BOX = (0.3, 0.3, 0.7, 0.7), (0.125, 0.125, 0.375, 0.375)
DOG, CAT = [("dog", CENTER_BOX)], [("cat", CENTER_BOX)]
EXPECTED_REGIONS = {
    "twosets": {"cats/b.jpg": CAT, "dogs/a.jpg": DOG},
    "captionids": {"train/a.jpg": [("dog", CORNER_BOX)], "val/b.jpg": [("cat", CORNER_BOX)]},
    "captions_file": {"a.png": [("dog", (0.125, 0.125, 0.625, 0.625))]},
    "pose": {"a.jpg": [("dog", (0.05, 0.05, 0.35, 0.35))]},
    "crowd": {"a.jpg": [("dog", CORNER_BOX)]},
    "tif": {"a.jpg": DOG, "b.tif": CAT, "c.jfif": CAT},
    "modes": {"cmyk.jpg": [], "grey.png": DOG, "i16.png": DOG, "rgba.png": DOG},
    "background": {"images/train/a.jpg": DOG, "images/train/bg.jpg": []},
    "zero": {"a.jpg": [("dog", CORNER_BOX)]},
    "yml": {"images/a.jpg": DOG},
    "yamlstr": {"images/a.jpg": DOG},
    "ipynb": {"images/a.jpg": DOG},
    "cvatcoco": {"images/train/0001.jpg": [("dog", CORNER_BOX)], "images/val/0001.jpg": [("dog", CORNER_BOX)]},
}
EXPECTED_WARNINGS = {
    "crowd": [("region_left_out", {"reason": "crowd_annotation"})],
    "zero": [("region_left_out", {"reason": "zero_area_annotation"})],
    "background": [("dataset_label_files_missing", {"count": 1, "first_path": "images/train/bg.jpg"})],
}

# Each of these describes DOG on an image of 100 x 50 pixels.
YOLO_LINE = "0 0.5 0.5 0.4 0.4"
VOC_XML = (
    "<annotation><filename>before renaming.jpg</filename><size><width>0</width><height>0</height></size><object>"
    "<name>dog</name><bndbox><xmin>30</xmin><ymin>15</ymin><xmax>70</xmax><ymax>35</ymax></bndbox></object></annotation>"
)
LABELME_DOCUMENT = {
    "imagePath": "..\\a.png",
    "shapes": [{"label": "dog", "shape_type": "rectangle", "points": [[30, 15], [70, 35]]}],
}


def create_coco_document(file_name="a.png", width=100, height=50, **annotation_fields):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": width, "height": height}],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [30, 15, 40, 20], **annotation_fields}],
    }


def write_files(directory, contents):
    """Write each file, and return `directory`. A content is text, a JSON value, or None for a 100 x 50 image."""
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 50)).save(path, "PNG")
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


def read_regions(directory):
    """Return the phrase and corners of each region by image path, and the code and fields of each warning."""
    warnings = []
    samples = list(read_dataset(directory, True, warnings.append))
    regions = {
        sample.image_path.relative_to(directory).as_posix(): [
            (region.phrase, tuple(round(value, 6) for value in region.shape.corners)) for region in sample.layout
        ]
        for sample in samples
    }
    assert len(regions) == len(samples)
    return regions, list(map(get_code_and_fields, warnings))


def get_code_and_fields(message):
    """A field that is a nested message is replaced by its code."""
    return message.code, {name: getattr(value, "code", value) for name, value in message.fields.items()}


@pytest.mark.parametrize("name", EXPECTED_REGIONS)
def test_read_dataset_reads_fixture(name):
    regions, warnings = read_regions(DATASETS / name)
    assert regions == EXPECTED_REGIONS[name]
    assert warnings == EXPECTED_WARNINGS.get(name, [])


@pytest.mark.parametrize(
    ("name", "expected"), [("captionids", ["a dog on grass", "a cat on a sofa"]), ("captions_file", ["a dog on snow"])]
)
def test_read_dataset_matches_captions_to_images(name, expected):
    assert [sample.caption for sample in read_dataset(DATASETS / name, True)] == expected


def test_read_dataset_applies_exif_orientation_to_fixture():
    (sample,) = read_dataset(DATASETS / "exif", True)
    assert sample.layout[0].shape == Box(0.5, 0, 1, 0.25)
    assert load_rgb_image(sample.image_path).size == (64, 128)


@pytest.mark.parametrize("polygons_as_boxes", [True, False])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_read_dataset_aligns_region_with_exif_oriented_image(tmp_path, orientation, polygons_as_boxes):
    pixels = np.zeros((50, 100), np.uint8)
    pixels[5:20, 10:30] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    polygon = [10, 5, 29.5, 5, 29.5, 19.5, 10, 19.5]
    write_files(tmp_path, {"c.json": create_coco_document(bbox=[10, 5, 20, 15], segmentation=[polygon])})
    (sample,) = read_dataset(tmp_path, polygons_as_boxes)
    object_mask = np.asarray(load_rgb_image(sample.image_path))[..., 0] > 0
    assert object_mask.shape == (100, 50)
    assert (rasterize_shape(sample.layout[0].shape, 100, 50) == object_mask).all()


def test_load_rgb_image_composites_alpha_and_rescales_16_bit_values(tmp_path):
    Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)).save(tmp_path / "gray.png")
    Image.fromarray(np.array([[[0, 0, 0, 0], [255, 0, 0, 255]]], np.uint8)).save(tmp_path / "alpha.png")
    assert np.asarray(load_rgb_image(tmp_path / "gray.png"))[0, :, 0].tolist() == [0, 128, 255]
    assert np.asarray(load_rgb_image(tmp_path / "alpha.png")).tolist() == [[[255, 255, 255], [255, 0, 0]]]
    for name in ("cmyk.jpg", "grey.png", "i16.png", "rgba.png"):
        assert load_rgb_image(DATASETS / "modes" / name).mode == "RGB"


@pytest.mark.parametrize(
    ("image_name", "contents"),
    [
        ("images/set/images/a.png", {"images/set/labels/a.txt": YOLO_LINE, "images/set/pets.yaml": "names: [dog]"}),
        ("train/images/a.PNG", {"train/labels/a.TXT": YOLO_LINE, "train/labels/classes.txt": "\ufeffdog\r\n"}),
        ("obj/a.b.png", {"obj/a.b.txt": YOLO_LINE, "cfg/obj.names": "dog", "__MACOSX/obj/a.b.png": ""}),
        ("JPEGImages/a.png", {"Annotations/a.xml": VOC_XML}),
        ("a.png", {"labels/a.json": LABELME_DOCUMENT}),
        ("a.png", {"_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\na.png,dog,30,15,70,35"}),
        ("a.png", {"c.json": create_coco_document("C:\\data\\A.PNG"), "a.txt": "a caption, and no YOLO"}),
        ("images/a.png", {"images/a.txt": "", "labels/a.txt": f"# mine\n{YOLO_LINE}", "classes.txt": "dog"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_read_dataset_supports_directory_structure(tmp_path, image_name, contents):
    directory = write_files(tmp_path / "images", {image_name: None, **contents})
    assert read_regions(directory) == ({image_name: DOG}, [])


@pytest.mark.parametrize(
    ("contents", "code", "fields"),
    [
        ({"a.txt": f"0 0.5\n{YOLO_LINE}"}, "region_left_out", {"reason": "invalid_label_row"}),
        ({"a.txt": f"{YOLO_LINE}\ndog was here"}, "region_left_out", {"reason": "invalid_label_row"}),
        (
            {"c.json": create_coco_document(), "a.txt": "0 0.1 0.1 0.1 0.1"},
            "dataset_label_files_ignored",
            {"count": 1, "first_path": "a.txt"},
        ),
        (
            {"c.json": create_coco_document(), "d.json": create_coco_document("deleted.png")},
            "dataset_images_missing",
            {"count": 1, "image_name": "deleted.png"},
        ),
    ],
)
def test_read_dataset_counts_unusable_input(tmp_path, contents, code, fields):
    write_files(tmp_path, {"a.png": None, "classes.txt": "dog", **contents})
    assert read_regions(tmp_path) == ({"a.png": DOG}, [(code, fields)])


@pytest.mark.parametrize(("deleted_split", "kept_split"), [("train", "val"), ("val", "train")])
def test_read_dataset_keeps_labels_of_deleted_image_from_its_namesake(tmp_path, deleted_split, kept_split):
    contents = {
        f"images/{kept_split}/a.png": None,
        f"instances_{kept_split}.json": create_coco_document(),
        f"instances_{deleted_split}.json": create_coco_document(bbox=[1, 1, 9, 9]),
    }
    assert read_regions(write_files(tmp_path, contents)) == (
        {f"images/{kept_split}/a.png": DOG},
        [("dataset_images_missing", {"count": 1, "image_name": "a.png"})],
    )


@pytest.mark.parametrize("caption", ["a dog on grass", "2 dogs, 1 ball", "1girl, solo\n4k"])
def test_read_dataset_reads_caption_file_beside_yolo_labels(tmp_path, caption):
    contents = {"images/a.png": None, "images/a.txt": caption, "labels/a.txt": YOLO_LINE, "classes.txt": "dog"}
    assert read_regions(write_files(tmp_path, contents)) == ({"images/a.png": DOG}, [])
    (sample,) = read_dataset(tmp_path, True)
    assert sample.caption == sample.layout.caption == caption


def test_read_dataset_follows_symbolic_links(tmp_path):
    write_files(tmp_path, {"other/a.png": None, "other/a.txt": YOLO_LINE, "set/classes.txt": "dog"})
    for link, target in (("set/linked", "other"), ("other/cycle", "set"), ("set/broken", "missing")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read_regions(tmp_path / "set") == ({"linked/a.png": DOG}, [("dataset_link_broken", {"path": "broken"})])


def test_read_dataset_merges_spellings_of_one_class(tmp_path):
    contents = {"a.png": None, "a.txt": f"{YOLO_LINE}\n1{YOLO_LINE[1:]}", "classes.txt": "dog\nDog"}
    assert read_regions(write_files(tmp_path, contents)) == (
        {"a.png": DOG * 2},
        [("dataset_classes_merged", {"phrase": "Dog", "class_name": "dog"})],
    )


@pytest.mark.parametrize(("known_names", "expected"), [(["Dog"], ["Dog", "Dog"]), (["Dog", "dog"], ["dog", "Dog"])])
def test_read_dataset_keeps_known_spellings(tmp_path, known_names, expected):
    write_files(tmp_path, {"a.png": None, "a.txt": f"{YOLO_LINE}\n1{YOLO_LINE[1:]}", "classes.txt": "dog\nDog"})
    (sample,) = read_dataset(tmp_path, polygons_as_boxes=True, known_class_names=known_names)
    assert [region.phrase for region in sample.layout] == expected


def test_read_dataset_ignores_unrelated_files(tmp_path):
    unrelated_files = {
        "results.csv": "epoch,a,b,c,d\n1,0.5,0.4,0.3,0.2",
        "sizes.csv": "a.png,100,50,3",
        "workflow.json": (ROOT / "workflows" / "01 Start here (SD 1.5).json").read_text(),
    }
    write_files(tmp_path, {"a.png": None, "c.json": create_coco_document(), **unrelated_files})
    regions, warnings = read_regions(tmp_path)
    assert regions == {"a.png": DOG}
    assert warnings == [("dataset_file_ignored", {"path": name}) for name in unrelated_files]


def test_read_dataset_warns_of_every_skipped_input(tmp_path):
    document = create_coco_document()
    write_files(
        tmp_path, {"a.png": None, "b.png": None, "c.json": document, "d.json": document, "meta.json": {"by": "me"}}
    )
    regions, warnings = read_regions(tmp_path)
    assert regions == {"a.png": DOG}
    assert warnings == [
        ("dataset_duplicate_annotations_ignored", {"image_name": "a.png", "path": "d.json", "first_path": "c.json"}),
        ("dataset_file_ignored", {"path": "meta.json"}),
        ("dataset_images_unannotated", {"count": 1, "first_path": "b.png"}),
    ]


def test_summarize_dataset_warnings_counts_skipped_regions_by_reason(tmp_path):
    document = create_coco_document()
    (annotation,) = document["annotations"]
    crowd, zero_area = annotation | {"iscrowd": 1}, annotation | {"bbox": [30, 15, 0, 20]}
    document["annotations"] += [crowd, zero_area, crowd]
    warnings = []
    list(read_dataset(write_files(tmp_path, {"a.png": None, "b.png": None, "c.json": document}), True, warnings.append))
    unannotated_warning, crowd_warning, zero_area_warning, _ = warnings
    crowd_line, zero_area_line, other_line = summarize_dataset_warnings(warnings)
    assert "2, such as c.json, image 'a.png': Region 2" in crowd_line
    assert "1, such as c.json, image 'a.png': Region 3" in zero_area_line
    assert crowd_line.endswith(str(crowd_warning.fields["reason"]))
    assert zero_area_line.endswith(str(zero_area_warning.fields["reason"]))
    assert other_line == str(unannotated_warning)


@pytest.mark.parametrize(
    ("contents", "code", "fields", "locations"),
    [
        ({"c.json": create_coco_document("../b.png")}, "dataset_has_no_annotations", {}, ()),
        (
            {"x/b.png": None, "y/b.png": None, "c.json": create_coco_document("b.png")},
            "dataset_image_not_unique",
            {"path": "c.json", "image_name": "b.png", "match_count": 2},
            (),
        ),
        ({"c.json": json.dumps(create_coco_document())[:-9]}, "unclosed_bracket", {}, ("c.json", "Line 1")),
        (
            {"c.json": create_coco_document(width=50, height=100, bbox=[5, 5, 9, 9])},
            "dataset_labels_transposed",
            {"width": 100, "height": 50, "canvas_width": 50, "canvas_height": 100},
            ("c.json, image 'a.png'",),
        ),
        (
            {"a.txt": "3 0.5 0.5 0.1 0.1", "classes.txt": "dog"},
            "unnamed_class_id",
            {"class_id": 3},
            ("a.txt", "Line 1"),
        ),
        ({"a.txt": YOLO_LINE}, "dataset_has_no_annotations", {}, ()),
        ({"a.png": "not an image", "c.json": create_coco_document()}, "image_unreadable", {"file_name": "a.png"}, ()),
    ],
)
def test_read_dataset_reports_error_with_location(tmp_path, contents, code, fields, locations):
    with raises_layout_error(code, **fields) as raised:
        read_regions(write_files(tmp_path, {"a.png": None, **contents}))
    assert raised.value.message.locations == locations
