"""The workflow templates in the frontend: their appearance, their API prompts and complete runs on the toy model."""

import io
import itertools
import json
import re

import numpy as np
import pytest
from helpers.editor_page import (
    CHANGE_TRACKER,
    VIEWPORT,
    approx_coordinates,
    find_node,
    read_workflow_file,
)
from helpers.layouts import DATA
from helpers.templates import fetch_node_definitions, skip_if_nodes_are_missing
from PIL import Image
from playwright.sync_api import expect

from docs.queue_layouts import send_request
from tools.comfyui.workflows import TOY_INPUTS, TOY_TEMPLATE, find_template_files, load_template
from tools.toy_models.unet.detector import detect_shapes

pytestmark = pytest.mark.browser

ENCODE = "LayoutControlTextEncode"
TEMPLATE_MATCHES = "a [1: red circle] and a [2: blue square] on a white background"
READ_NODE_BOUNDS = """async () => {
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  const { scale } = app.canvas.ds;
  return app.graph.nodes.map((node) => {
    const rect = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)?.getBoundingClientRect();
    const [x, y, width, height] = node.getBounding();
    return [node.title, x, y, x + (rect ? rect.width / scale : width), y + (rect ? rect.height / scale : height)];
  });
}"""
# Measures the text, because a resize handle under Nodes 2.0 adds to the `scrollHeight` of every note.
IS_NOTE_TEXT_VISIBLE = """(heading) => {
  const textBottom = heading.parentElement.lastElementChild.getBoundingClientRect().bottom;
  for (let element = heading.parentElement; ; element = element.parentElement) {
    const { height, bottom } = element.getBoundingClientRect();
    if (height && textBottom > bottom) return false;
    if (element.matches(".dom-widget, .lg-node")) return true;
  }
}"""
# The frontend debounces its writes of unsaved workflows: to localStorage in 1.47, and to IndexedDB in later releases.
WAIT_FOR_DRAFT = r"""async (fragments) => {
  const awaitRequest = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  async function readDrafts() {
    const drafts = Object.values(localStorage);
    const name = "comfy-workflow-drafts";
    if ((await indexedDB.databases()).some((database) => database.name === name)) {
      const database = await awaitRequest(indexedDB.open(name));
      drafts.push(...(await awaitRequest(database.transaction("payloads").objectStore("payloads").getAll())));
      database.close();
    }
    // A draft has the layout as JSON inside JSON.
    return drafts.map((draft) => JSON.stringify(draft).replaceAll("\\", ""));
  }
  const deadline = performance.now() + 30000;
  while (!(await readDrafts()).some((draft) => fragments.every((fragment) => draft.includes(fragment)))) {
    if (performance.now() > deadline) throw new Error(`No draft contained ${fragments.join(" and ")} within 30 s.`);
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}"""


@pytest.fixture(scope="module")
def omit_optional_defaults(server):
    """An API prompt may omit an optional input that has its default, such as one that a later ComfyUI added.

    Titles are removed too, because they default to display names, which may change.
    """
    definitions = fetch_node_definitions(server.address)

    def omit_defaults(prompt):
        for node in prompt.values():
            del node["_meta"]
            for name, (_, *options) in definitions[node["class_type"]]["input"].get("optional", {}).items():
                settings = dict(*options)
                if node["inputs"].get(name) == settings.get("default", settings.get("options", [""])[0]):
                    del node["inputs"][name]
        return prompt

    return omit_defaults


@pytest.fixture
def template_viewport(editor_page):
    """The smallest viewport at which every template must open legibly."""
    editor_page.page.set_viewport_size({"width": 1600, "height": 1000})
    editor_page.page.wait_for_function("app.canvas.canvas.width > 1500")
    yield
    editor_page.page.set_viewport_size(VIEWPORT)


def open_from_templates_dialog(page, name, first_phrase):
    """Open the template `name`, and wait for its region `first_phrase`."""
    page.get_by_role("button", name="Templates").first.click()
    page.get_by_role("dialog").get_by_text("layout_control").click()
    titles = page.get_by_role("dialog").get_by_role("heading", name=re.compile(r"^\d\d "))
    expect(titles.first).to_have_text("01 Start here (SD 1.5)")
    assert titles.all_inner_texts() == sorted(titles.all_inner_texts())
    page.get_by_role("dialog").get_by_text(find_template_files()[name].stem).first.click()
    # Newer frontends offer to download a template's models before they open it.
    skip_download_button = page.get_by_role("button", name="Just open")
    skip_download_button.or_(page.locator(".lc-label", has_text=first_phrase)).first.wait_for()
    if skip_download_button.is_visible():
        skip_download_button.click()


def download_image(locator):
    return send_request(locator.evaluate("(image) => image.src"))


def assert_nodes_do_not_overlap(page):
    for (first_title, *first), (second_title, *second) in itertools.combinations(page.evaluate(READ_NODE_BOUNDS), 2):
        is_disjoint = first[2] <= second[0] or second[2] <= first[0] or first[3] <= second[1] or second[3] <= first[1]
        assert is_disjoint, (first_title, second_title)


def assert_nodes_are_inside_groups(page, groups):
    group_bounds = [(x, y, x + width, y + height) for x, y, width, height in (group["bounding"] for group in groups)]
    for title, left, top, right, bottom in page.evaluate(READ_NODE_BOUNDS):
        assert any(x0 <= left and y0 <= top and right <= x1 and bottom <= y1 for x0, y0, x1, y1 in group_bounds), title


def assert_template_is_legible(editor_page, name):
    """Open the template `name`, and leave it open."""
    page, workflow = editor_page.page, read_workflow_file(name)
    editor_page.open_as_template(workflow)
    editor_page.close_inactive_workflows()
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    heading = page.get_by_role("heading", name=note.splitlines()[0].removeprefix("## "))
    expect(heading).to_be_in_viewport()
    editor_page.save_screenshot(f"template_{name}")
    assert not page.evaluate("app.canvas.low_quality")
    assert heading.evaluate(IS_NOTE_TEXT_VISIBLE)
    assert_nodes_do_not_overlap(page)
    assert_nodes_are_inside_groups(page, workflow["groups"])


def test_toy_model_template_runs_from_the_templates_dialog(editor_page, renderer):
    page = editor_page.page
    editor_page.build_workflow()
    open_from_templates_dialog(page, TOY_TEMPLATE, "a red circle")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_test_id("queue-button").click()
    backdrop = page.locator(".lc-backdrop")
    expect(backdrop).to_have_js_property("naturalWidth", 256, timeout=180000)
    expect(editor_page.get_report(ENCODE)).to_have_value(TEMPLATE_MATCHES)
    image = np.asarray(Image.open(io.BytesIO(download_image(backdrop))))
    assert {f"a {detection.phrase}": detection.box for detection in detect_shapes(image).detections} == {
        region["phrase"]: pytest.approx([256 * coordinate for coordinate in region["box"]], abs=16)
        for region in editor_page.regions
    }
    expect(editor_page.notifications).to_have_count(0)
    editor_page.wait_for_render()
    editor_page.save_screenshot("toy_model_template")


def test_drawn_layout_and_result_survive_reload_and_png_round_trip(editor_page, renderer):
    page = editor_page.page
    labels, backdrop = page.locator(".lc-label"), page.locator(".lc-backdrop")
    editor_page.build_workflow()
    editor_page.close_inactive_workflows()
    open_from_templates_dialog(page, "boxdiff_rabbit", "a rabbit")
    expect(labels).to_have_text(["a rabbit", "sunglasses"])
    assert (page.locator(".lg-node").count() > 0) == (renderer == "nodes2")
    editor_page.set_widgets(**TOY_INPUTS, width=384, height=256, steps=4, method="strict")
    editor_page.set_widget("CLIPTextEncode", "text", "")
    editor_page.set_widget(ENCODE, "text", "a red circle, a blue square and a green triangle on a white background")
    editor_page.pan_to_editor()
    for _ in range(2):
        editor_page.select_row(0)
        editor_page.press_keys("Delete")
    assert editor_page.regions == []

    editor_page.drag_mouse((0.06, 0.15), (0.32, 0.55))
    editor_page.enter_phrase("a red circle")
    editor_page.drag_mouse((0.93, 0.55), (0.68, 0.15))
    editor_page.enter_phrase("a blue square")
    editor_page.click_button("Scribble")
    editor_page.drag_mouse((0.5, 0.52), (0.62, 0.9), (0.38, 0.9), (0.49, 0.54))
    editor_page.enter_phrase("a green triangle")
    regions = editor_page.regions
    assert [region["phrase"] for region in regions] == ["a red circle", "a blue square", "a green triangle"]
    assert regions[0]["box"] == approx_coordinates(0.06, 0.15, 0.32, 0.55)
    assert regions[1]["box"] == approx_coordinates(0.68, 0.15, 0.93, 0.55)
    assert regions[2]["strokes"][0]["points"][0] == approx_coordinates(0.5, 0.52)

    page.get_by_label("Backdrop").select_option("result")
    page.get_by_test_id("queue-button").click()
    expect(backdrop).to_be_visible(timeout=90000)
    expect(backdrop).to_have_js_property("naturalWidth", 384, timeout=90000)
    expect(backdrop).to_have_js_property("naturalHeight", 256)
    png = download_image(backdrop)
    editor_page.save_screenshot("drawn")

    page.evaluate(WAIT_FOR_DRAFT, [editor_page.get_layout_value(), '"backdrop":"result"'])
    editor_page.reload_page()
    expect(labels).to_have_count(3)
    expect(backdrop).to_be_visible()
    assert download_image(backdrop) == png
    assert editor_page.regions == regions

    editor_page.build_editor()
    page.locator("#comfy-file-input").set_input_files({"name": "result.png", "mimeType": "image/png", "buffer": png})
    expect(labels).to_have_count(3)
    assert editor_page.regions == regions


def test_every_template_is_legible_and_matches_its_api_prompt(
    editor_page, server, renderer, template_viewport, omit_optional_defaults, subtests
):
    """Uses subtests, because resizing the viewport for each template takes as long as loading it."""
    for name in find_template_files():
        with subtests.test(name):
            prompt = load_template(name)
            skip_if_nodes_are_missing(server.address, prompt)
            assert_template_is_legible(editor_page, name)
            assert omit_optional_defaults(editor_page.api_prompt) == omit_optional_defaults(prompt)


def test_legibility_checks_detect_overflowing_note(editor_page, renderer):
    """The text is clipped, or under Nodes 2.0 in ComfyUI 0.30 the node grows out of its group."""
    workflow = read_workflow_file(TOY_TEMPLATE)
    (note,) = (node for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    note["widgets_values"] = ["## Too long" + "\n\nparagraph" * 60]
    editor_page.open_as_template(workflow)
    heading = editor_page.page.get_by_role("heading", name="Too long")
    expect(heading).to_be_in_viewport()
    with pytest.raises(AssertionError):
        assert heading.evaluate(IS_NOTE_TEXT_VISIBLE)
        assert_nodes_are_inside_groups(editor_page.page, workflow["groups"])


@pytest.mark.parametrize("name", ["boxdiff_import", "layoutdiffuse_train"])
def test_release_1_template_loads_completely_with_the_same_prompt(editor_page, renderer, name, omit_optional_defaults):
    workflow = json.loads((DATA / "released" / f"{name}.json").read_text())
    prompt = json.loads((DATA / "released" / f"{name}_api.json").read_text())
    editor_page.open_as_template(workflow)
    counts = editor_page.page.evaluate("[app.graph.nodes.length, app.graph.links.size]")
    assert counts == [len(workflow["nodes"]), len(workflow["links"])]
    assert omit_optional_defaults(editor_page.api_prompt) == omit_optional_defaults(prompt)


def test_text_encode_report_survives_tab_switch_undo_and_subgraph(editor_page, renderer):
    page, report, encode_node = editor_page.page, editor_page.get_report(ENCODE), find_node(ENCODE)
    editor_page.open_as_template(read_workflow_file(TOY_TEMPLATE))
    expect(report).to_have_value("")
    editor_page.set_widgets(steps=2)
    editor_page.run_workflow()
    expect(report).to_have_value(TEMPLATE_MATCHES)
    page.wait_for_function(f"{find_node('SaveImage')}.imgs?.[0].naturalWidth === 256")
    editor_page.save_screenshot("first_run")
    assert_nodes_do_not_overlap(page)

    html = "<img src=x onerror=window.wasInjected=1>"
    text, matches = f"{html}, a blue square", f"{html}, a [2: blue square], a [1: red circle]"
    editor_page.set_widget(ENCODE, "text", text)
    editor_page.set_widgets(steps=1)
    prompt = editor_page.api_prompt
    editor_page.run_workflow()
    expect(report).to_have_value(matches)
    report.click()
    editor_page.press_keys("x", "Control+a")
    assert report.evaluate("(area) => area.value.slice(area.selectionStart, area.selectionEnd)") == matches
    assert editor_page.api_prompt == prompt and page.evaluate(f"{encode_node}.serialize().widgets_values") == [text]
    assert "[2:" not in json.dumps(prompt) and page.evaluate("window.wasInjected") is None

    workflow = editor_page.get_active_workflow()
    editor_page.load_workflow(read_workflow_file("boxdiff_rabbit"))
    expect(report).to_have_value("")
    editor_page.switch_to_workflow(workflow)
    expect(report).to_have_value(matches)

    page.evaluate(f"() => {{ {encode_node}.title = 'Renamed'; {CHANGE_TRACKER}.captureCanvasState(); }}")
    page.evaluate(f"{CHANGE_TRACKER}.undo()")
    assert page.evaluate(f"{encode_node}.title") == "Layout Text Encode"
    expect(report).to_have_value(matches)

    page.evaluate(f"() => {{ app.graph.convertToSubgraph(new Set([{encode_node}])); }}")
    # Every node of the second run is cached.
    for _ in range(2):
        page.evaluate("() => { app.nodeOutputs = {}; }")
        editor_page.run_workflow()
    editor_page.open_subgraph()
    expect(report).to_have_value(matches)
    editor_page.build_workflow((ENCODE, {}))
    editor_page.switch_to_workflow(workflow)
    page.wait_for_function("app.canvas.graph !== app.rootGraph")
    expect(report).to_have_value(matches)
    editor_page.save_screenshot("matches_in_subgraph")
