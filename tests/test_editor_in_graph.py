"""How the editor interacts with ComfyUI's undo history, shortcuts, tabs, panels and subgraphs."""

import json

import pytest
from helpers.editor_fuzzer import TEXT_NODE, TEXT_NODE_TYPE, EditorFuzzer
from helpers.editor_page import (
    EDITOR,
    EDITOR_NODE,
    EXPORT,
    NODE_ANCHOR,
    SUBGRAPH_NODE,
    approx_coordinates,
    is_post_to,
    serialize_layout,
)
from layout_control.layout.formats import read_layout
from layout_control.layout.geometry.rasterization import get_bounding_box
from layout_control.layout.geometry.region_masks import rasterize_region_masks
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

DOG = {"phrase": "dog", "box": [0.2, 0.2, 0.5, 0.5]}


def build_editor_with_text_node(editor_page, *regions):
    editor_page.build_workflow((TEXT_NODE_TYPE, {}), (EDITOR, {"layout": serialize_layout(*regions)}), (EXPORT, {}))
    editor_page.pan_to_editor()


def get_queued_regions(editor_page):
    (editor,) = (node for node in editor_page.api_prompt.values() if node["class_type"] == EDITOR)
    return json.loads(editor["inputs"]["layout"])["regions"]


def test_editor_invariants_hold_after_random_actions(editor_page, renderer, pytestconfig):
    fuzzer = EditorFuzzer(editor_page, seed=renderer)
    try:
        for _ in range(pytestconfig.getoption("--editor-actions")):
            fuzzer.apply_random_action()
    finally:
        print(len(fuzzer.action_log), "actions, ending with", *fuzzer.action_log[-12:])
        editor_page.save_screenshot("random")


def test_undo_applies_only_to_the_focused_component(editor_page, renderer):
    page = editor_page.page
    build_editor_with_text_node(editor_page, DOG)
    editor_page.pan_to_node(TEXT_NODE)
    page.mouse.click(NODE_ANCHOR[0] + 100, NODE_ANCHOR[1] + 70)
    page.keyboard.type("text")
    editor_page.pan_to_editor()
    editor_page.click_button("Box")
    editor_page.drag_mouse((0.6, 0.6), (0.9, 0.9))
    page.keyboard.type("cat")
    editor_page.press_keys(*["Control+z"] * 6)
    assert editor_page.regions == [DOG] and page.evaluate(f"{TEXT_NODE}.widgets[0].value") == "text"

    editor_page.press_keys("Control+y")
    editor_page.wait_for_undo_step()
    original_title = page.evaluate(f"{TEXT_NODE}.title")
    page.evaluate(f"() => {{ {TEXT_NODE}.title = 'Renamed'; }}")
    editor_page.click_graph_background()
    editor_page.press_graph_shortcut("Control+z")
    assert page.evaluate(f"{TEXT_NODE}.title") == original_title
    editor_page.pan_to_editor()
    assert len(get_queued_regions(editor_page)) == 2
    editor_page.click_button("Undo")
    assert get_queued_regions(editor_page) == [DOG]


def test_promoted_layout_is_editable_inside_and_outside_the_subgraph(editor_page, renderer):
    page, expected_phrases = editor_page.page, ["dog", "inside", "outside"]
    build_editor_with_text_node(editor_page, DOG)
    editor_page.convert_to_subgraph(EDITOR)
    editor_page.promote_widget(EDITOR, "layout")
    editor_page.pan_to_editor()
    editor_page.click_button("Box")
    editor_page.drag_mouse((0.6, 0.6), (0.9, 0.9))
    editor_page.enter_phrase("inside")
    editor_page.execute_command("Comfy.Graph.ExitSubgraph")
    editor_page.pan_to_editor(SUBGRAPH_NODE)
    editor_page.drag_mouse((0.6, 0.2), (0.9, 0.4))
    editor_page.enter_phrase("outside")
    editor_page.save_screenshot("promoted")
    page.evaluate("async () => app.loadGraphData((await app.graphToPrompt()).workflow)")
    editor_page.pan_to_editor(SUBGRAPH_NODE)
    expect(editor_page.labels).to_have_text(expected_phrases)
    assert [region["phrase"] for region in get_queued_regions(editor_page)] == expected_phrases
    page.evaluate(f"() => {{ {SUBGRAPH_NODE}.subgraph.removeInput({SUBGRAPH_NODE}.subgraph.inputs[0]); }}")
    assert [region["phrase"] for region in get_queued_regions(editor_page)] == expected_phrases


def test_editor_is_read_only_while_layout_is_linked(editor_page, renderer):
    build_editor_with_text_node(editor_page, DOG)
    editor_page.page.evaluate(f"() => {{ {TEXT_NODE}.connect(0, {EDITOR_NODE}, 'layout'); }}")
    expect(editor_page.editor.locator(".lc-hint")).to_have_attribute("data-code", "layout_input_linked")
    expect(editor_page.editor).to_have_js_property("inert", True)
    editor_page.page.evaluate(f"() => {{ {TEXT_NODE}.disconnectOutput(0); }}")
    expect(editor_page.labels).to_have_text(["dog"])


def test_overlay_allows_run_shortcut_and_keeps_focus_after_closing(editor_page, renderer):
    page = editor_page.page
    build_editor_with_text_node(editor_page, DOG)
    editor_page.click_button("Enlarge")
    editor_page.click_canvas(0.3, 0.3)
    with page.expect_response(is_post_to("/prompt")):
        editor_page.press_keys("Control+Enter")
    editor_page.press_keys("Escape", "Escape")
    expect(page.locator(".lc-overlay")).to_have_count(0)
    editor_page.press_keys("Control+z", "Delete")
    editor_page.wait_for_render()
    assert editor_page.regions == [DOG] and page.evaluate("app.graph.nodes.length") == 3


def test_wheel_scrolls_the_region_list_and_zooms_over_the_canvas(editor_page, renderer):
    page = editor_page.page
    corners = [(index % 10 / 10, index // 10 / 5 + 0.05) for index in range(50)]
    regions = [
        {"phrase": f"object {number}", "box": [x, y, x + 0.09, y + 0.12]} for number, (x, y) in enumerate(corners, 1)
    ]
    build_editor_with_text_node(editor_page, *regions)
    editor_page.click_canvas(0.65, 0.72)
    selected_row = editor_page.editor.locator("li[aria-current=true]")
    expect(selected_row.locator(".lc-swatch")).to_have_text("37")
    expect(selected_row).to_be_in_viewport(ratio=0.9)
    editor_page.save_screenshot("fifty")
    selected_row.get_by_label("Region's name").click()
    editor_page.press_keys("ArrowDown", "Escape")
    expect(selected_row.locator(".lc-swatch")).to_have_text("38")
    page.mouse.wheel(0, -3000)
    expect(editor_page.editor.locator(".lc-region-list")).to_have_js_property("scrollTop", 0)
    assert page.evaluate("app.canvas.ds.scale") == 1
    page.mouse.move(*editor_page.to_page_points((0.5, 0.5))[0])
    page.mouse.wheel(0, 100)
    page.wait_for_function("app.canvas.ds.scale < 1")


def test_editor_fits_its_node_with_properties_panel_and_when_narrow(editor_page, renderer):
    page, editor = editor_page.page, editor_page.editor
    build_editor_with_text_node(editor_page, DOG)
    initial_width = editor.bounding_box()["width"]
    page.evaluate(f"app.canvas.selectNode({EDITOR_NODE})")
    for _ in range(2):
        page.get_by_role("button", name="Toggle properties panel").last.click()
        editor_page.pan_to_editor()
        assert editor.bounding_box()["width"] == pytest.approx(initial_width, abs=1)
    page.evaluate(f"{EDITOR_NODE}.setSize([250, 780])")
    editor_page.pan_to_editor()
    editor_page.select_row(0)
    box = editor.bounding_box()
    right_edges = editor.locator("button, select, input").evaluate_all(
        "(controls) => controls.map((control) => control.getBoundingClientRect().right)"
    )
    editor_page.save_screenshot("narrow")
    assert box["width"] < 250 and max(right_edges) <= box["x"] + box["width"] + 1


def test_canvas_aspect_ratio_follows_linked_width_and_height(editor_page, renderer):
    build_editor_with_text_node(editor_page, DOG)
    editor_page.page.evaluate(
        f"""() => {{
          const nodes = ["PrimitiveInt", "GetImageSize", "EmptyImage"].map((type) => LiteGraph.createNode(type));
          for (const node of nodes) app.graph.add(Object.assign(node, {{ pos: [0, 2000] }}));
          const [integer, imageSize, image] = nodes;
          integer.widgets[0].value = 1024;
          integer.widgets[1].value = "fixed";
          integer.connect(0, {EDITOR_NODE}, "width");
          image.widgets[1].value = 256;
          image.connect(0, imageSize, 0);
          window.linkHeight = () => void imageSize.connect(1, {EDITOR_NODE}, "height");
        }}"""
    )

    def measure_aspect_ratio():
        editor_page.wait_for_render()
        box = editor_page.editor.locator(".lc-canvas").bounding_box()
        return box["width"] / box["height"]

    assert measure_aspect_ratio() == pytest.approx(2, abs=0.01)
    editor_page.page.evaluate("linkHeight()")
    editor_page.run_workflow()
    assert measure_aspect_ratio() == pytest.approx(4, abs=0.01)


def test_drag_moves_small_box_and_moves_and_resizes_mask(editor_page):
    editor_page.build_editor(
        {"phrase": "ant", "box": [0.2, 0.2, 0.23, 0.23]},
        {"phrase": "pond", "mask": {"size": [4, 4], "counts": [10, 1, 5]}},
    )
    editor_page.click_button("Move")
    editor_page.click_canvas(0.215, 0.215)
    editor_page.drag_mouse((0.215, 0.215), (0.315, 0.215))
    assert editor_page.regions[0]["box"] == approx_coordinates(0.3, 0.2, 0.33, 0.23)
    editor_page.click_canvas(0.6, 0.6)
    editor_page.drag_mouse((0.6, 0.6), (0.5, 0.7))
    editor_page.drag_mouse((0.65, 0.85), (0.9, 0.95))
    mask = read_layout(editor_page.get_layout_value())[0][1].shape
    assert list(get_bounding_box(mask, 512, 512).corners) == approx_coordinates(0.4, 0.6, 0.9, 0.95)
    assert mask.bitmap.mean() == pytest.approx(0.5 * 0.35, abs=0.01)


def test_restacking_sets_occlusion_and_disabling_preserves_strength(editor_page):
    disjoint_region = {"phrase": "far", "box": [0.8, 0.8, 1, 1]}
    editor_page.build_editor(DOG | {"strength": 0.5}, {"phrase": "cat", "box": [0.4, 0.4, 0.7, 0.7]}, disjoint_region)

    def get_phrases_at_overlap():
        layout = read_layout(editor_page.get_layout_value())[0]
        masks = rasterize_region_masks(
            [region.shape for region in layout], [region.depth for region in layout], (20, 20)
        )
        return [region.phrase for region, mask in zip(layout, masks, strict=True) if mask[9, 9]]

    editor_page.select_row(0)
    editor_page.click_button("To front")
    assert get_phrases_at_overlap() == ["dog"] and editor_page.regions[2] == disjoint_region
    editor_page.click_button("To back")
    assert get_phrases_at_overlap() == ["cat"]
    checkbox = editor_page.editor.get_by_label("On", exact=True).first
    checkbox.click()
    expect(editor_page.editor.locator(".lc-region.lc-disabled")).to_have_text(["dog"])
    assert editor_page.regions[0]["strength"] == 0
    editor_page.save_screenshot("depth_and_disabled")
    checkbox.click()
    assert editor_page.regions[0]["strength"] == 0.5
