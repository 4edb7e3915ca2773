"""An editor's linked size, its Fetch button, and an editor that starts from another one."""

import json
import re

import pytest
from helpers.editor_page import EDITOR, EXPORT, IMPORT, create_prompt, serialize_layout
from playwright.sync_api import expect

from docs.queue_layouts import send_request

pytestmark = pytest.mark.browser

DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.5, 0.5]}
CAT = {"phrase": "cat", "box": [0.6, 0.6, 0.9, 0.9]}
FIRST_NODE, SECOND_NODE, THIRD_NODE = (f"app.graph.getNodeById({node_id})" for node_id in (1, 2, 3))
STALE_CLASS = re.compile("lc-stale")


def create_editor(*regions, **inputs):
    return EDITOR, {"width": 512, "height": 512, "layout": serialize_layout(*regions), **inputs}


def link_size(node_id, first_slot=0):
    return {"width": [str(node_id), first_slot], "height": [str(node_id), first_slot + 1]}


def get_size_label(editor_page):
    return editor_page.editor.locator(".lc-canvas-size")


def expect_current_size(editor_page, width, height):
    expect(get_size_label(editor_page)).to_have_text(f"{width} × {height}")  # noqa: RUF001
    expect(get_size_label(editor_page)).not_to_have_class(STALE_CLASS)


def test_canvas_follows_resolution_selector_without_a_run(editor_page, renderer):
    selector = ("ResolutionSelector", {"aspect_ratio": "1:1 (Square)", "megapixels": 1.0, "multiple": 8})
    editor_page.load_prompt(create_prompt(selector, create_editor(DOG, **link_size(1)), (EXPORT, {"layout": ["2", 0]})))
    editor_page.pan_to_editor()
    expect_current_size(editor_page, 1024, 1024)
    editor_page.set_widgets(aspect_ratio="21:9 (Ultrawide)", megapixels=0.7, multiple=28)
    expect_current_size(editor_page, 1316, 560)
    assert editor_page.run_workflow()["2"]["canvas"] == [1316, 560]


def test_computed_size_is_stale_until_fetched(editor_page, renderer):
    editor_page.load_prompt(
        create_prompt(
            ("EmptyImage", {"width": 96, "height": 64, "batch_size": 1, "color": 0}),
            create_editor(DOG, **link_size(4)),
            create_editor(**link_size(2, first_slot=1)),
            ("GetImageSize", {"image": ["1", 0]}),
        )
    )
    for width in (96, 32):
        editor_page.set_widget("EmptyImage", "width", width)
        editor_page.pan_to_editor(SECOND_NODE)
        expect(get_size_label(editor_page)).to_have_class(STALE_CLASS)
        editor_page.click_button("Fetch")
        expect_current_size(editor_page, width, 64)
        editor_page.pan_to_editor(THIRD_NODE)
        expect_current_size(editor_page, width, 64)
    editor_page.set_widgets(layout=serialize_layout(CAT))
    editor_page.wait_for_render()
    expect_current_size(editor_page, 32, 64)


def test_fetch_adds_no_tile_to_media_assets(editor_page, server):
    page = editor_page.page
    editor_page.load_prompt(
        create_prompt(
            (IMPORT, {"text": serialize_layout(DOG)}),
            create_editor(start_from=["1", 0]),
            ("EmptyImage", {"width": 8, "height": 8, "batch_size": 1, "color": 0}),
            ("SaveImage", {"images": ["3", 0], "filename_prefix": "after_fetch"}),
        )
    )
    send_request(f"{server.address}/api/history", {"clear": True})
    editor_page.pan_to_editor()
    editor_page.click_button("Fetch")
    expect(editor_page.labels).to_have_text(["dog"])
    # Once the tile of a later run is displayed, the list includes the Fetch job.
    editor_page.run_workflow()
    editor_page.execute_command("Workspace.ToggleSidebarTab.assets")
    tiles = page.locator(".sidebar-content-container [data-selected]")
    expect(tiles).to_contain_text(["after_fetch"])
    editor_page.save_screenshot("media_assets")
    expect(tiles).to_have_count(1)
    editor_page.execute_command("Workspace.ToggleSidebarTab.assets")


def test_second_editor_takes_the_size_of_its_source(editor_page, renderer):
    page = editor_page.page
    editor_page.build_workflow((EDITOR, {"width": 768}), (EDITOR, {}))
    editor_page.pan_to_editor(SECOND_NODE)
    expect_current_size(editor_page, 768, 512)
    editor_page.set_widget(EDITOR, "height", 320)
    expect_current_size(editor_page, 768, 320)

    # A workflow that was saved without the size links opens without them.
    page.evaluate(f"() => {{ for (const slot of [1, 2]) {FIRST_NODE}.disconnectOutput(slot); }}")
    editor_page.load_workflow(page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))"))
    editor_page.pan_to_editor(SECOND_NODE)
    expect_current_size(editor_page, 512, 512)
    editor_page.click_button("Take its size")
    expect_current_size(editor_page, 768, 320)


def test_linking_start_from_keeps_a_size_that_the_user_set(editor_page):
    editor_page.build_workflow((EDITOR, {"width": 768}), (EDITOR, {"height": 256}))
    editor_page.pan_to_editor(SECOND_NODE)
    expect_current_size(editor_page, 512, 256)


def test_each_editor_shows_the_result_of_its_own_layout(editor_page):
    editor_page.load_prompt(
        create_prompt(
            create_editor(DOG),
            create_editor(start_from=["1", 0], **link_size(1, first_slot=1)),
            ("LayoutControlPreview", {"layout": ["1", 0], "width": 64, "height": 64}),
            ("PreviewImage", {"images": ["3", 0]}),
            ("LayoutControlPreview", {"layout": ["2", 0], **link_size(1, first_slot=1)}),
            ("SaveImage", {"images": ["5", 0], "filename_prefix": "second"}),
        )
    )
    editor_page.run_workflow()
    for node, width in ((FIRST_NODE, 64), (SECOND_NODE, 512)):
        editor_page.pan_to_editor(node)
        expect(editor_page.editor.locator(".lc-backdrop")).to_have_js_property("naturalWidth", width)


@pytest.mark.parametrize("origin", ["drawn", "stored without ids"])
def test_edit_and_deletion_follow_regions_that_are_renamed_and_moved_in_the_source(editor_page, renderer, origin):
    stored_regions = [] if origin == "drawn" else [DOG, CAT]
    editor_page.build_workflow((EDITOR, {"layout": serialize_layout(*stored_regions)}), (EDITOR, {}), (EXPORT, {}))
    editor_page.pan_to_editor(FIRST_NODE)
    for region in [DOG, CAT][len(stored_regions) :]:
        editor_page.drag_mouse(region["box"][:2], region["box"][2:])
        editor_page.enter_phrase(region["phrase"])
    editor_page.pan_to_editor(SECOND_NODE)
    editor_page.select_row(1)
    editor_page.press_keys("Delete")
    editor_page.select_row(0)
    editor_page.editor.get_by_label("Region's lettering").fill("WOOF")

    editor_page.pan_to_editor(FIRST_NODE)
    for index, phrase in enumerate(["wolf", "lion"]):
        editor_page.select_row(index)
        editor_page.press_keys("Shift+ArrowLeft", "Enter")
        editor_page.enter_phrase(phrase)
    wolf, lion = json.loads(editor_page.get_layout_value(FIRST_NODE))["regions"]
    assert wolf["box"][0] < 0.19 and lion["box"][0] < 0.59
    editor_page.pan_to_editor(SECOND_NODE)
    expect(editor_page.labels).to_have_text([re.compile("wolf")])
    assert json.loads(editor_page.run_workflow()["3"]["text"][0])["regions"] == [wolf | {"text": "WOOF"}]
