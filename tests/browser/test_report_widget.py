"""The report widgets and image previews in the pack's nodes."""

import json
import re
import shutil
import uuid

import pytest
from helpers.editor_page import EXPORT, IMPORT, create_prompt, find_node, find_widget
from helpers.templates import create_dataset_workflow
from playwright.sync_api import expect

from tools.comfyui.workflows import set_inputs
from tools.paths import TOY_UNET

pytestmark = pytest.mark.browser

ENCODE, CHECK, SAVE = "LayoutControlTextEncode", "LayoutControlCheck", "LayoutControlSaveDataset"
HTML = "<img src=x onerror=window.wasInjected=1>"
ARRANGE_IN_ROW = """(nodeTypes) => {
  for (const node of app.graph.nodes) {
    node.pos = [100 + 450 * nodeTypes.indexOf(node.type), nodeTypes.includes(node.type) ? 150 : 3000];
  }
  Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
  app.canvas.setDirty(true, true);
}"""


def expect_report(editor_page, node_type, expected):
    editor_page.pan_to_node(find_node(node_type))
    expect(editor_page.get_report(node_type)).to_have_value(expected)


def expect_preview_count(editor_page, node_type, expected):
    page, node = editor_page.page, find_node(node_type)
    editor_page.pan_to_node(node)
    if editor_page.renderer == "nodes2":
        node_id = page.evaluate(f"{node}.id")
        expect(page.locator(f'.lg-node[data-node-id="{node_id}"] img[src*="/view"]')).to_have_count(expected)
    else:
        page.wait_for_function(f"({node}.imgs?.length ?? 0) === {expected}")


def format_expected_report(editor_page, outputs, node_type):
    """Return the text that the server sent for the node, with each code span in quotation marks."""
    (node_id,) = (node_id for node_id, node in editor_page.api_prompt.items() if node["class_type"] == node_type)
    return re.sub(r"`([^`]+)`", r"“\1”", "\n".join(outputs[node_id]["text"]))


def match_region_count(count):
    return re.compile(rf"\b{count} regions")


def create_table(*phrases):
    return "\n".join(["phrase,x0,y0,x1,y1", *(f"{phrase},0.1,0.1,0.6,0.6" for phrase in phrases)])


def create_encode_prompt():
    return create_prompt(
        (IMPORT, {"text": create_table("cat")}),
        (ENCODE, {"clip": ["3", 1], "layout": ["1", 0], "text": "a cat"}),
        ("CheckpointLoaderSimple", {"ckpt_name": TOY_UNET.name}),
        ("PreviewAny", {"source": ["2", 1]}),
    )


def create_dataset_prompt(directory_name):
    """The image is blank, so Layout Check keeps it only with `keep` set to "the best"."""
    return create_prompt(
        (IMPORT, {"text": create_table("red circle")}),
        ("EmptyImage", {"width": 64, "height": 64, "batch_size": 1, "color": 0xFFFFFF}),
        ("SmallShapeFinder", {"image": ["2", 0]}),
        (CHECK, {"layout": ["1", 0], "images": ["2", 0], "boxes": ["3", 0], "keep": "the best"}),
        (SAVE, {"layout": ["4", 1], "images": ["4", 0], "folder": directory_name}),
    )


def test_reports_are_plain_text_and_not_serialized(editor_page, renderer):
    page, unparsed_line = editor_page.page, f"{HTML} {renderer}"
    prompt = create_dataset_workflow(steps=1, method="fast", folder=uuid.uuid4().hex, keep="the best")
    set_inputs(prompt, batch_size=1)
    set_inputs(prompt, (IMPORT,), text=f"{unparsed_line}\nlabel,x,y,w,h\n{HTML},10,10,40,40", width=64, height=64)
    expected_fragments = {
        IMPORT: [unparsed_line, "x y width height", "64 x 64"],
        CHECK: ["“skip”", HTML],
        SAVE: ["images/000001_layout_0.png"],
    }
    editor_page.load_prompt(prompt)
    page.evaluate(ARRANGE_IN_ROW, list(expected_fragments))
    outputs = editor_page.run_workflow()
    for node_type, fragments in expected_fragments.items():
        expected_report = format_expected_report(editor_page, outputs, node_type)
        assert [fragment for fragment in fragments if fragment not in expected_report] == []
        expect(editor_page.get_report(node_type)).to_have_value(expected_report)
    if renderer == "classic":
        assert page.evaluate(f"{find_widget(find_node(CHECK), 'report')}.computedHeight") >= 220
        assert page.evaluate(f"{find_widget(find_node(CHECK), 'skip')}.computedHeight") <= 80
    editor_page.save_screenshot("reports")
    serialized_graph = json.dumps(page.evaluate("app.graphToPrompt()"))
    assert json.dumps(editor_page.get_report(IMPORT).input_value()) not in serialized_graph
    assert not page.evaluate("window.wasInjected")


@pytest.mark.parametrize("is_in_subgraph", [False, True])
def test_text_encode_report_follows_quick_and_cached_runs(editor_page, renderer, is_in_subgraph):
    editor_page.load_prompt(create_encode_prompt())
    if is_in_subgraph:
        editor_page.convert_to_subgraph(ENCODE)
    for text in ("a cat", "a cat and `code`", "a cat"):
        editor_page.set_widget(ENCODE, "text", text)
        editor_page.run_with_late_response()
        expect_report(editor_page, ENCODE, text.replace("cat", "[1: cat]"))


def test_import_report_follows_quick_runs_in_nested_subgraph(editor_page, renderer):
    editor_page.load_prompt(create_encode_prompt())
    for _ in range(2):
        editor_page.convert_to_subgraph(IMPORT)
    for phrases in (["cat", "dog"], ["cat", "dog", "hen"]):
        editor_page.set_widget(IMPORT, "text", create_table(*phrases))
        editor_page.run_with_late_response()
        expect_report(editor_page, IMPORT, match_region_count(len(phrases)))


def test_report_is_cleared_when_run_fails_before_its_node(editor_page, renderer):
    editor_page.load_prompt(create_encode_prompt())
    editor_page.run_workflow()
    expect_report(editor_page, ENCODE, "a [1: cat]")
    editor_page.set_widget(IMPORT, "text", "")
    editor_page.run_workflow()
    expect_report(editor_page, IMPORT, "")
    expect_report(editor_page, ENCODE, "")


def test_report_belongs_to_the_subgraph_instance_that_was_opened(editor_page, renderer):
    page = editor_page.page
    editor_page.build_workflow((IMPORT, {}), (EXPORT, {}))
    editor_page.convert_to_subgraph(IMPORT)
    editor_page.promote_widget(IMPORT, "text")
    editor_page.execute_command("Comfy.Graph.ExitSubgraph")
    page.evaluate(
        """(tables) => {
          const first = app.graph.nodes.find((node) => node.subgraph);
          const second = LiteGraph.createNode(first.type);
          const output = LiteGraph.createNode("LayoutControlExport");
          for (const node of [second, output]) app.graph.add(node);
          second.connect(0, output, 0);
          window.instances = [first, second];
          instances.forEach((node, index) => (node.widgets.find(({ name }) => name === "text").value = tables[index]));
        }""",
        [create_table("cat", "dog"), create_table("cat", "dog", "hen")],
    )
    editor_page.run_workflow()
    for index, region_count in enumerate((2, 3)):
        page.evaluate("(index) => app.canvas.openSubgraph(instances[index].subgraph, instances[index])", index)
        expect_report(editor_page, IMPORT, match_region_count(region_count))
        editor_page.execute_command("Comfy.Graph.ExitSubgraph")


@pytest.mark.parametrize("is_in_subgraph", [False, True])
def test_save_dataset_shows_no_stale_result_when_check_keeps_nothing(editor_page, renderer, is_in_subgraph):
    editor_page.load_prompt(create_dataset_prompt(uuid.uuid4().hex))
    if is_in_subgraph:
        editor_page.convert_to_subgraph(SAVE)
    editor_page.run_workflow()
    expect_report(editor_page, SAVE, re.compile(r"images/000001\.png"))
    expect_preview_count(editor_page, SAVE, 1)
    keep_widget = find_widget(f"app.rootGraph.findNodesByType('{CHECK}')[0]", "keep")
    editor_page.page.evaluate(f"() => {{ {keep_widget}.value = 'all that pass'; }}")
    editor_page.run_workflow()
    expect_report(editor_page, SAVE, re.compile("^Nothing was saved"))
    expect_preview_count(editor_page, SAVE, 0)
    editor_page.save_screenshot("nothing_saved")


def test_save_dataset_reports_repeated_run_and_deleted_directory(editor_page, renderer, server):
    directory = server.base_directory / "output" / uuid.uuid4().hex
    editor_page.load_prompt(create_dataset_prompt(directory.name))
    saved_report = format_expected_report(editor_page, editor_page.run_workflow(), SAVE)
    duplicate_report = format_expected_report(editor_page, editor_page.run_with_late_response(), SAVE)
    assert duplicate_report != saved_report
    assert "images/000001.png" in saved_report and "images/000001.png" in duplicate_report
    expect_report(editor_page, SAVE, duplicate_report)
    expect_preview_count(editor_page, SAVE, 1)  # The request for this image must end before its file is deleted.
    assert [path.name for path in directory.glob("images/*")] == ["000001.png"]
    shutil.rmtree(directory)
    editor_page.run_with_late_response()
    expect_report(editor_page, SAVE, saved_report)
    expect_preview_count(editor_page, SAVE, 1)
    assert [path.name for path in directory.glob("images/*")] == ["000001.png"]
