"""Tables and lines of regions: scenes, optional columns, and the accounting of everything else in the text."""

import csv
import io
import random

import pytest
from helpers.annotation_files import import_layout, raises_located_error, run_import
from helpers.messages import raises_layout_error
from layout_control.layout.formats.coordinates import CORNERS
from layout_control.layout.regions import Box, Region, build_layout

from tools.paths import ROOT

LEFT, RIGHT = Box(0, 0, 0.5, 1), Box(0.5, 0, 1, 1)
STORYBOARD = [
    build_layout(
        [Region("girl", LEFT, prompt='red hair,\n"smiling"', depth=1.5), Region("sign", RIGHT, 0.5, text="2024")],
        "a bakery; dawn",
    ),
    build_layout([], "an empty street"),
    build_layout([Region("cat", RIGHT)], "a roof"),
]
HEADER = "scene,caption,phrase,prompt,text,depth,strength,x0,y0,x1,y1\n"
STORYBOARD_TABLES = {
    "repeated": HEADER + '1,a bakery; dawn,girl,"red hair,\n""smiling""",,1.5,,0,0,0.5,1\n'
    "2,an empty street,,,,,,,,,\n3,a roof,cat,,,,,0.5,0,1,1\n1,a bakery; dawn,sign,,2024,,0.5,0.5,0,1,1\n",
    "merged cells": HEADER + '1,a bakery; dawn,girl,"red hair,\n""smiling""",,1.5,,0,0,0.5,1\n'
    ",,sign,,2024,,0.5,0.5,0,1,1\n,,,,,,,,,,\n2,an empty street\n3,a roof,cat,,,,,0.5,0,1,1\n",
    "heading rows": HEADER + '1,a bakery; dawn\n,,girl,"red hair,\n""smiling""",,1.5,,0,0,0.5,1\n'
    ",,sign,,2024,,0.5,0.5,0,1,1\n2,an empty street\n3,a roof\n,,cat,,,,,0.5,0,1,1\n",
    "excel": "\ufeffsep=;\r\nShot No.;Global prompt;Name;Region prompt;Lettering;Depth;Strength (%);X;Y;W;H\r\n"
    '1;"a bakery; dawn";girl;"red hair,\n""smiling""";;1,5;;0;0;0,5;1\r\n'
    ";;sign;;2024;;50;0,5;0;0,5;1\r\n2;an empty street;;;;;;;;;\r\n3;a roof;cat;;;;;0,5;0;0,5;1\r\n",
    "markdown": "Here is the storyboard:\n\n"
    "| Panel | Caption | Phrase | Prompt | Text | Depth | Strength | Box (x0, y0, x1, y1) |\n|:-|-|-|-|-|-|-|-|\n"
    '| **1** | a bakery; dawn | girl | red hair,<br>"smiling" | — | 1.5 | - | [0, 0, 0.5, 1] |\n'
    '||| sign | | "2024" | | 0.5 | [0.5, 0, 1, 1] |\n| 2 | an empty street | | | | | | |\n'
    "| 3 | a roof | cat | | | | | [0.5, 0, 1, 1] |\n\n- The girl is on the left.",
}


def import_layouts(text, **inputs):
    result = run_import(text, index=-1, **inputs)
    assert result.errors == []
    return [image.layout for image in result.images]


def get_phrases(text, **inputs):
    return [[region.phrase for region in layout] for layout in import_layouts(text, **inputs)]


@pytest.mark.parametrize("variant", STORYBOARD_TABLES)
def test_table_gives_one_complete_layout_per_scene(variant):
    result = run_import(STORYBOARD_TABLES[variant], index=-1)
    assert [image.layout for image in result.images] == STORYBOARD
    assert [image.name for image in result.images] == ["1", "2", "3"]
    assert result.warnings == result.errors == []


def test_table_written_by_csv_module_round_trips():
    rng = random.Random(0)
    words = ["a", "dog,", '"big"', "x;y", "two\nlines", "#1", "[a]", '["b"', "{c|d}", "<box>", "1 2 3 4", "<think>"]
    for _ in range(150):
        rows, expected_layouts = [], []
        for scene in range(rng.randint(1, 4)):
            caption, *prompts = ("the " + " ".join(rng.choices(words, k=3)) for _ in range(rng.randint(1, 4)))
            expected_layouts.append(build_layout([Region("dog", LEFT, prompt=prompt) for prompt in prompts], caption))
            rows += [[scene, caption]] if not prompts or rng.random() < 0.3 else []
            for prompt in prompts:
                is_merged = rows and rows[-1][0] == scene and rng.random() < 0.5
                rows.append([*(["", ""] if is_merged else [scene, caption]), "dog", prompt, *LEFT.corners])
        file = io.StringIO()
        writer = csv.writer(file, delimiter=rng.choice(",;\t"))
        writer.writerows([["scene", "caption", "phrase", "prompt", "x0", "y0", "x1", "y1"], *rows])
        assert import_layouts(file.getvalue()) == expected_layouts, file.getvalue()


@pytest.mark.parametrize("title", ["scene", "Shot", "panel #", "frame_id", "Page", "image", "slide no", "file_path"])
def test_table_groups_rows_by_scene_column(title):
    text = f"phrase,x0,y0,x1,y1,{title}\nfox,0,0,1,1,A\nowl,0,0,1,1,B\nhen,0,0,1,1,B"
    assert get_phrases(text) == [["fox"], ["owl", "hen"]]


def test_table_groups_rows_by_all_scene_columns():
    text = "page,panel,phrase,x0,y0,x1,y1\n1,1,a,0,0,1,1\n,,b,0,0,1,1\n,2,c,0,0,1,1\n2,1,d,0,0,1,1"
    assert get_phrases(text) == [["a", "b"], ["c"], ["d"]]
    assert [image.name for image in run_import(text, index=-1).images] == ["1-1", "1-2", "2-1"]


def test_table_reads_canvas_size_and_ids_of_each_scene():
    text = "scene,width,height,id,phrase,x0,y0,x1,y1\n"
    text += "A,200,100,1,a,0,0,100,100\n,,,2,b,100,0,200,100\nB,50,80,1,c,0,0,25,80"
    first, second = run_import(text, index=-1).images
    assert [(region.id, region.shape) for region in first.layout] == [("1", LEFT), ("2", RIGHT)]
    assert (second.width, second.height, second.layout[0].shape) == (50, 80, LEFT)


@pytest.mark.parametrize(
    "text",
    [
        "phrase,x0,y0,x1,y1,width,height\ndog,100,0,200,100,200,100",
        "phrase,x0,y0,x1,y1,canvas\ndog,100,0,200,100,200x100",
        "phrase,x,y,w,h,width,height\ndog,100,0,100,100,200,100",
        "phrase,x0,y0,x1,y1,width,height\ndog,0.5,0,1,1,0.5,1",
        "phrase,x0 (0-1000),y0 (0-1000),x1 (0-1000),y1 (0-1000)\ndog,500,0,1000,1000",
        'phrase,"box (x, y, w, h) in %"\ndog,"50, 0, 50, 100"',
        "# x0,y0,x1,y1,label\n0.5,0,1,1,dog",
        ",phrase,x0,y0,x1,y1,score,notes\n0,dog,0.5,0,1,1,0.9,7",
        "caption,x0,y0,x1,y1\ndog,0.5,0,1,1",
        "scene,text,x0,y0,x1,y1\nA,dog,0.5,0,1,1",
    ],
)
def test_table_accounts_for_each_column_without_warning(text):
    result = run_import(text)
    assert (result.images[0].layout, result.warnings) == (build_layout([Region("dog", RIGHT)]), [])


def test_table_without_scene_column_has_one_caption():
    layout = import_layout("caption,prompt,text,x0,y0,x1,y1\na shop,a sign,OPEN,0,0,0.5,1\n,a cat,,0.5,0,1,1")
    assert layout == build_layout([Region("a sign", LEFT, text="OPEN"), Region("a cat", RIGHT)], "a shop")


@pytest.mark.parametrize(
    ("titles", "first_cells", "second_cells", "code", "fields"),
    [
        ("phrase,angle", "a,0", "b,30°", "unknown_field", {"key": "angle", "value": "30°"}),
        ("phrase,dpeth", "a,", "b,2", "unknown_field", {"key": "dpeth"}),
        ("phrase,", "a,", "b,2", "unknown_field", {"key": "column 2"}),
        ("phrase,anchor", "a,center", "b,center", "unknown_field", {"key": "anchor"}),
        ("phrase,X0", "a,0", "b,0", "duplicate_key", {"key": "x0"}),
        ("phrase,phrase", "a,c", "b,d", "duplicate_key", {"key": "phrase"}),
        ("phrase,width", "a,512", "b,512", "incomplete_image_size", {"key": "width", "missing_key": "height"}),
        ("phrase,units", "a,mm", "b,mm", "unknown_coordinate_format", {"value": "mm"}),
        ("phrase,canvas", "a,64x64", "b,64x32", "scene_values_conflict", {"field": "image size"}),
        ("scene,caption,phrase", "1,day,a", ",night,b", "scene_values_conflict", {"value": "night"}),
        ("caption,phrase", "day,a", "night,b", "scene_values_conflict", {"first_value": "day"}),
        ("scene,phrase", ",a", "2,b", "scene_missing", {"scene": "2"}),
        ("take,phrase", "A,a", "B,b", "ambiguous_grouping_field", {"key": "take", "values": ["A", "B"]}),
        ("phrase,take", "a,A", "b,A,0,0,1,1\nc,B", "ambiguous_grouping_field", {"key": "take"}),
        ("scene,caption,phrase", '1,"day,a', "2,night,b", "invalid_csv_row", {}),
        ("scene,caption,phrase", "1,day,", ",,", "missing_box_label", {}),
        ("id,phrase", "1,a", "1,b,0,0,1,1\n2,c", "ambiguous_grouping_field", {"key": "id"}),
        ("phrase,id", "a,1", "b,,0,0,1,1\nc,2", "ambiguous_grouping_field", {"key": "id"}),
        ("no,phrase", "1,a", "1,b,0,0,1,1\n2,c", "ambiguous_grouping_field", {"key": "no"}),
        ("phrase", "# 1 fan", "b", "comment_has_box", {"line": "# 1 fan,0,0,1,1"}),
        ("phrase", "a", "# b", "comment_has_box", {"line": "# b,0,0,1,1"}),
        ("phrase", "a", "# Scene 2\nb", "heading_between_rows", {"line": "# Scene 2"}),
        ("phrase", "a", "## Night\nphrase,x0,y0,x1,y1\nb", "heading_between_rows", {"line": "## Night"}),
        ("scene,phrase", "1,a", "1,b,0,,,\n1,c", "cell_not_numeric", {"value": ""}),
    ],
)
def test_table_rejects_what_could_change_a_box_or_a_name(titles, first_cells, second_cells, code, fields):
    text = f"{titles},x0,y0,x1,y1\n{first_cells},0,0,1,1\n{second_cells},0,0,1,1"
    with raises_layout_error(code, **fields):
        run_import(text)


@pytest.mark.parametrize(
    ("text", "code", "fields"),
    [
        ("phrase,promt,x0,y0,x1,y1\na,red,0,0,1,1", "fields_unread", {"keys": "'promt'", "count": 1}),
        (
            "shot,phrase,description,x0,y0,x1,y1\n1,a,red,0,0,1,1",
            "fields_unread",
            {"keys": "'description'", "count": 1},
        ),
        (
            "shot,phrase,mood,x0,y0,x1,y1\n1,a,sad,0,0,1,1\n2,a,sad,0,0,1,1",
            "fields_unread",
            {"keys": "'mood'", "count": 1},
        ),
        ("phrase,angle,x0,y0,x1,y1\na,0,0,0,1,1", "fields_unread", {"keys": "'angle'", "count": 1}),
        ("id,phrase,x0,y0,x1,y1\n1,a,0,0,1,1\n2,b,0,0,1,1", "id_read_as_region_id", {}),
        ("scene,phrase,x0,y0,x1,y1\n1,a,0,0,1,1\nTotal,,,,,", "scene_empty", {"name": "Total"}),
        ("dog: [0, 0, 1, 1] - on the grass", "line_text_ignored", {"text": "on the grass"}),
    ],
)
def test_text_readers_warn_of_unused_text(text, code, fields):
    (warning,) = run_import(text, index=-1, coordinates=CORNERS).warnings
    assert (warning.code, warning.fields) == (code, fields)


@pytest.mark.parametrize(
    ("line", "unexpected_text"),
    [
        ("dog [0, 0, 1, 1] 0.9", "0.9"),
        ("dog [0, 0, 1, 1], cat [0, 0, 1, 1]", "cat [0, 0, 1, 1"),
        ("dog (0.9): [0, 0, 1, 1]", "dog (0.9)"),
        ("dog: x=0, y=0, w=1, h=1, angle=30", "angle=30"),
        ("dog 10 20 30 40 1", "10"),
        ("1,1,96,192,100,100,1,-1,-1,-1", "100"),
        ("0,0,0.5,0.5,1", "1"),
        ("A,dog,0,0,1,1", "A"),
        ("a.jpg dog 0 0 1 1", "a.jpg dog"),
        ("<obj>dog</obj> [0, 0, 1, 1]", "<obj>dog</obj>"),
        ("bbox: [0, 0, 1, 1]", "bbox"),
    ],
)
def test_line_rejects_leftover_number_tag_or_cell(line, unexpected_text):
    with raises_located_error("unexpected_text_in_line", ["Line 1"], text=unexpected_text):
        run_import(line, coordinates=CORNERS)


def test_line_label_may_contain_a_number_or_parentheses():
    text = "player 2: 0 0 1 1\nplayer 3,0,0,1,1\n- dog (left): [0, 0, 1, 1]\nbox [0, 0, 1, 1]"
    assert get_phrases(text, coordinates=CORNERS) == [["player 2", "player 3", "dog (left)", "box"]]


def test_yolo_comment_is_not_a_header():
    assert import_layout("# class x y w h\n0 0.25 0.5 0.5 1", class_names="dog")[0].shape == LEFT


def test_line_rejects_key_below_its_label():
    with raises_located_error("unexpected_text_in_line", ["Line 2"], text="box"):
        run_import("- phrase: dog\n  box: [0, 0, 1, 1]", coordinates=CORNERS)


def test_yolo_line_rejects_trailing_number_that_is_no_confidence():
    with raises_located_error("invalid_yolo_confidence", ["Line 1"], value=45):
        run_import("0 0.5 0.5 0.2 0.2 45", class_names="dog")


def test_caption_line_after_table_is_the_caption():
    assert import_layout("phrase,x0,y0,x1,y1\ndog,0,0,1,1\n\nCaption: a park, in spring").caption == "a park, in spring"


def test_table_rejects_point_that_may_separate_thousands():
    with raises_located_error("ambiguous_point", ["Line 2"], value="1.336"):
        run_import("phrase;x0;y0;x1;y1\ndog;96;192;1.336;480", width=1920, height=1080)


def test_table_treats_whole_scene_numbers_with_a_point_as_integers():
    assert get_phrases("scene,phrase,x0,y0,x1,y1\n1,a,0,0,1,1\n1.0,b,0,0,1,1") == [["a", "b"]]


@pytest.mark.parametrize("spelling", ["CAFÉ 1", "cafe\u0301 1", "café\xa01", "café 1.", "café \uff11"])
def test_table_groups_spellings_of_one_scene(spelling):
    assert get_phrases(f"scene,phrase,x0,y0,x1,y1\ncafé 1,a,0,0,1,1\n{spelling},b,0,0,1,1") == [["a", "b"]]


def test_table_separates_file_names_that_differ_in_case():
    assert get_phrases("file,phrase,x0,y0,x1,y1\na.png,a,0,0,1,1\nA.png,b,0,0,1,1") == [["a"], ["b"]]


def test_caption_line_may_have_no_break_spaces():
    assert import_layout("Background\xa0prompt:\xa0a park\nphrase,x0,y0,x1,y1\ndog,0,0,1,1").caption == "a park"


def test_table_does_not_take_the_box_size_for_the_canvas():
    layout = import_layout('phrase,bbox (xywh),width,height\ndog,"100 0 100 100",100,100', width=200, height=100)
    assert layout[0].shape == RIGHT
    with raises_layout_error("unknown_canvas_size"):
        run_import('phrase,bbox (xywh),width,height\ndog,"10 10 100 100",100,100')


def test_table_in_the_help_page_gives_two_layouts():
    table = (ROOT / "web/docs/LayoutControlImport.md").read_text(encoding="utf-8").split("```")[1].removeprefix("csv")
    assert get_phrases(table) == [["girl", "sign"], ["cat"]]


def test_yolo_polygon_in_pixels_is_rejected():
    with raises_located_error("invalid_yolo_coordinate", ["Line 1"], count=10, value=192):
        run_import("1 1 96 192 100 100 1 -1 -1 -1", class_names="a\nb", width=768, height=512)


def test_z_index_is_the_negated_depth():
    layout = import_layout("phrase,zIndex,x0,y0,x1,y1\nback,0,0,0,1,1\nfront,2,0,0,1,1")
    assert [region.depth for region in layout] == [0, -2]


def test_retinanet_csv_gives_one_layout_per_image():
    text = "a.jpg,0,0,50,100,cow\nb.jpg,,,,,\na.jpg,50,0,100,100,cat"
    expected_layouts = [build_layout([Region("cow", LEFT), Region("cat", RIGHT)]), build_layout([])]
    assert import_layouts(text, width=100, height=100) == expected_layouts


@pytest.mark.parametrize("line", ["b.jpg,1,0,0,50,100", "b.jpg,0,0,50,100,0.9,cow"])
def test_retinanet_csv_rejects_other_columns(line):
    with raises_located_error("invalid_retinanet_line", ["Line 1"], line=line):
        run_import(line, width=100, height=100)


def test_table_rejects_too_many_rows():
    with raises_layout_error("limit_exceeded", unit="table rows", limit=100_000):
        run_import("scene,phrase,x0,y0,x1,y1\n" + "1,\n" * 100_001)
