"""One test for each frontend internal that web/ uses, and the guarantees of web/comfyui/monkeypatches.js.

A failure here names the internal that a new frontend release changed.
"""

import pytest
from helpers.editor_page import (
    CHANGE_TRACKER,
    EDITOR,
    EDITOR_NODE,
    EXPORT,
    IMPORT,
    SUBGRAPH_NODE,
    create_prompt,
    find_node,
)
from playwright.sync_api import expect

from tools.pack import PACK

pytestmark = pytest.mark.browser

TABLE = "phrase,x0,y0,x1,y1\ndog,0.1,0.1,0.6,0.6"
COUNT_PACK_FRAME_REQUESTS = f"""async () => {{
  const original = window.requestAnimationFrame;
  let requestCount = 0;
  window.requestAnimationFrame = (callback) => {{
    if (new Error().stack.includes("/extensions/{PACK}/")) requestCount++;
    return original(callback);
  }};
  for (let frame = 0; frame < 10; frame++) await new Promise((resolve) => original(resolve));
  window.requestAnimationFrame = original;
  return requestCount;
}}"""


def import_module(path):
    """Return JavaScript for the module at `path`, which is relative to web/."""
    return f"(await import('/extensions/{PACK}/{path}'))"


def build_without_layout(editor_page):
    editor_page.build_workflow(("EmptyImage", {"width": 8, "height": 8}), ("PreviewImage", {}))


def test_api_queue_prompt_receives_prompt_and_targets_and_returns_prompt_id(editor_page):
    build_without_layout(editor_page)
    call = editor_page.page.evaluate(
        """async () => {
          const original = app.api.queuePrompt;
          const call = {};
          app.api.queuePrompt = async function (...args) {
            Object.assign(call, { nodeIds: Object.keys(args[1].output), targetIds: args[2].partialExecutionTargets });
            return (call.response = await original.apply(this, args));
          };
          const cached = new Promise((resolve) => app.api.addEventListener("execution_cached", resolve));
          const finished = new Promise((resolve) => app.api.addEventListener("execution_success", resolve));
          await app.queuePrompt(0, 1, ["2"]).finally(() => (app.api.queuePrompt = original));
          await finished;
          return { ...call, eventPromptId: (await cached).detail.prompt_id };
        }"""
    )
    assert call["nodeIds"] == ["1", "2"] and call["targetIds"] == ["2"]
    assert call["response"]["prompt_id"] == call["eventPromptId"]


def test_create_promoted_host_widget_receives_input_id_and_source_widget(editor_page):
    editor_page.build_editor()
    editor_page.convert_to_subgraph(EDITOR)
    editor_page.page.evaluate(
        f"""() => {{
          const node = {SUBGRAPH_NODE};
          const original = node.createPromotedHostWidget;
          node.createPromotedHostWidget = function (input, widgetId, sourceWidget) {{
            window.promotion = [input.name, widgetId === input.widgetId, sourceWidget.type];
            return (window.promotedWidget = original.call(this, input, widgetId, sourceWidget));
          }};
        }}"""
    )
    editor_page.promote_widget(EDITOR, "layout")
    assert editor_page.page.evaluate("promotion") == ["layout", True, "layout_control_editor"]
    assert (
        editor_page.page.evaluate(f"{SUBGRAPH_NODE}.widgets.filter((widget) => widget === promotedWidget).length") == 1
    )
    assert editor_page.page.evaluate("promotedWidget.element.matches('.lc-container')")


def test_project_promoted_widget_stores_the_value_that_is_queued(editor_page):
    editor_page.build_editor()
    editor_page.convert_to_subgraph(EDITOR)
    editor_page.promote_widget(EDITOR, "layout")
    editor_page.page.evaluate(
        f"""() => {{
          const node = {SUBGRAPH_NODE};
          const {{ name, widgetId }} = node.inputs.find(({{ name }}) => name === "layout");
          node._projectPromotedWidget({{ name, widgetId }}).value = "stored";
        }}"""
    )
    assert [node["inputs"]["layout"] for node in editor_page.api_prompt.values()].count("stored") == 1


def test_pinned_computed_disabled_and_connection_suppressed_keep_a_linked_widget_visible(editor_page, renderer):
    editor_page.build_workflow(("PrimitiveStringMultiline", {}), (EDITOR, {}))
    editor_page.page.evaluate(f"() => {{ app.graph.nodes[0].connect(0, {EDITOR_NODE}, 'layout'); }}")
    editor_page.pan_to_editor()
    expect(editor_page.editor).to_be_visible()
    expect(editor_page.editor.locator(".lc-hint")).to_have_attribute("data-code", "layout_input_linked")


def test_pinned_widget_width_ignores_the_assignment_that_resizes_other_dom_widgets(editor_page):
    editor_page.set_renderer("classic")
    editor_page.build_workflow(("PrimitiveStringMultiline", {}), (EDITOR, {}))
    editor_page.pan_to_editor()
    editor_width = editor_page.editor.bounding_box()["width"]
    editor_page.page.evaluate(
        "app.graph.nodes.forEach((node) => node.widgets.forEach((widget) => (widget.width = 120)))"
    )
    editor_page.pan_to_node("app.graph.nodes[0]")
    editor_page.page.wait_for_function("app.graph.nodes[0].widgets[0].element.offsetWidth === 100")
    assert editor_page.editor.bounding_box()["width"] == editor_width


def test_change_tracker_undo_queue_receives_active_state_on_capture(editor_page):
    build_without_layout(editor_page)
    assert editor_page.page.evaluate(
        f"""() => {{
          const {{ activeState }} = {CHANGE_TRACKER};
          app.graph.nodes[0].title = "Renamed";
          {CHANGE_TRACKER}.captureCanvasState();
          return {CHANGE_TRACKER}.undoQueue.at(-1) === activeState && {CHANGE_TRACKER}.activeState !== activeState;
        }}"""
    )


def test_is_loading_graph_and_workflow_graph_detect_tab_load_and_undo(editor_page):
    build_without_layout(editor_page)
    samples = editor_page.page.evaluate(
        f"""async () => {{
          const {{ isGraphLoading }} = {import_module("comfyui/navigation_events.js")};
          const {{ prototype }} = LiteGraph.registered_node_types.EmptyImage;
          const samples = [];
          prototype.onConfigure = () => samples.push(isGraphLoading());
          await app.loadGraphData(app.graph.serialize());
          app.graph.nodes[0].title = "Renamed";
          {CHANGE_TRACKER}.captureCanvasState();
          await {CHANGE_TRACKER}.undo();
          delete prototype.onConfigure;
          return {{ during: samples, after: isGraphLoading() }};
        }}"""
    )
    assert samples == {"during": [True, True], "after": False}


def test_workflow_store_reports_open_workflow_action(editor_page):
    build_without_layout(editor_page)
    editor_page.page.evaluate(
        "() => { window.actions = []; app.extensionManager.workflow.$onAction(({ name }) => actions.push(name)); }"
    )
    build_without_layout(editor_page)
    assert "openWorkflow" in editor_page.page.evaluate("actions")


def test_canvas_dispatches_set_graph_and_subgraph_opened(editor_page):
    build_without_layout(editor_page)
    editor_page.page.evaluate(
        """() => {
          window.events = {};
          for (const type of ["litegraph:set-graph", "subgraph-opened"]) {
            app.canvas.canvas.addEventListener(type, ({ detail }) => (events[type] = detail));
          }
        }"""
    )
    editor_page.convert_to_subgraph("EmptyImage")
    assert editor_page.page.evaluate("events['litegraph:set-graph'].newGraph === app.canvas.graph")
    assert editor_page.page.evaluate(f"events['subgraph-opened'].fromNode === {SUBGRAPH_NODE}")


def test_lgraph_node_get_input_link_returns_the_outer_link_of_a_subgraph_node(editor_page):
    build_without_layout(editor_page)
    editor_page.convert_to_subgraph("PreviewImage")
    assert (
        editor_page.page.evaluate(f"String(LGraphNode.prototype.getInputLink.call({SUBGRAPH_NODE}, 0).origin_id)")
        == "1"
    )


def test_app_widgets_string_creates_a_read_only_text_area(editor_page, renderer):
    editor_page.build_workflow((IMPORT, {}))
    editor_page.pan_to_node("app.graph.nodes[0]")
    editor_page.set_widgets(report="shown")
    report = editor_page.get_report(IMPORT)
    expect(report).to_have_value("shown")
    expect(report).not_to_be_editable()


def test_app_node_outputs_is_keyed_by_subgraph_and_node_id(editor_page):
    build_without_layout(editor_page)
    editor_page.convert_to_subgraph("PreviewImage")
    editor_page.page.evaluate(
        """() => {
          const output = { images: [{ filename: "contract.png", subfolder: "", type: "temp" }] };
          app.nodeOutputs[`${app.canvas.graph.id}:${app.canvas.graph.nodes[0].id}`] = output;
          app.canvas.graph.nodes[0].onDrawBackground();
        }"""
    )
    assert editor_page.page.evaluate(f"{find_node('PreviewImage')}.images[0].filename") == "contract.png"


def test_node_data_output_node_marks_output_nodes(editor_page):
    build_without_layout(editor_page)
    assert editor_page.page.evaluate("app.graph.nodes.map((node) => node.constructor.nodeData.output_node)") == [
        False,
        True,
    ]


def test_nodes2_element_has_lg_node_class_and_data_node_id(editor_page):
    editor_page.set_renderer("nodes2")
    editor_page.build_editor()
    expect(editor_page.page.locator('.lg-node[data-node-id="1"] .lc-container')).to_have_count(1)


def test_monkeypatches_install_once(editor_page):
    editor_page.build_editor()
    editor_page.convert_to_subgraph(EDITOR)
    assert editor_page.page.evaluate(
        f"""async () => {{
          const patches = {import_module("comfyui/monkeypatches.js?second_copy")};
          const getMethods = () => [app.api.queuePrompt, {SUBGRAPH_NODE}.createPromotedHostWidget];
          const before = getMethods();
          patches.observeQueuePrompt(() => {{}});
          patches.enablePromotedDomWidgets({SUBGRAPH_NODE}, "layout_control_editor", () => {{}});
          return getMethods().map((method, index) => method === before[index]);
        }}"""
    ) == [True, True]


def test_failing_queue_listener_does_not_block_run(editor_page):
    build_without_layout(editor_page)
    editor_page.page.evaluate(
        f"""async () => {{
          window.isListenerBroken = true;
          {import_module("comfyui/prompt_tracking.js")}.addQueueListener(() => {{
            if (window.isListenerBroken) throw new Error("broken listener");
          }});
        }}"""
    )
    try:
        assert editor_page.run_workflow()["2"]["images"]
    finally:
        editor_page.page.evaluate("window.isListenerBroken = false")
    assert any("broken listener" in error for error in editor_page.console_errors)
    editor_page.console_errors.clear()


def test_queue_prompt_wrapper_propagates_a_rejection(editor_page):
    message = editor_page.page.evaluate(
        "app.api.queuePrompt(0, { output: {}, workflow: {} }).catch((error) => error.response.error.type)"
    )
    assert message == "prompt_no_outputs"


def test_run_without_layout_requests_no_history(editor_page):
    prompt = create_prompt(("EmptyImage", {"width": 16, "height": 8}), ("PreviewImage", {"images": ["1", 0]}))
    editor_page.load_prompt(prompt)
    urls = []

    def record_url(request):
        urls.append(request.url)

    editor_page.page.on("request", record_url)
    for _ in range(2):
        assert editor_page.run_workflow()["2"]["images"]
    editor_page.page.remove_listener("request", record_url)
    assert [url for url in urls if url.endswith("/prompt")] and not [url for url in urls if "/history?" in url]


@pytest.mark.parametrize("restore_action", ["undo", "add_node", "open_subgraph", "switch_tab"])
def test_polling_runs_only_while_an_editor_is_in_the_displayed_graph(editor_page, renderer, restore_action):
    page = editor_page.page
    editor_page.build_editor()
    assert page.evaluate(COUNT_PACK_FRAME_REQUESTS) > 0
    if restore_action == "open_subgraph":
        page.evaluate(f"() => {{ app.graph.convertToSubgraph(new Set([{EDITOR_NODE}])); }}")
    elif restore_action == "switch_tab":
        build_without_layout(editor_page)
    else:
        page.evaluate(f"() => {{ app.graph.remove({EDITOR_NODE}); {CHANGE_TRACKER}.captureCanvasState(); }}")
        page.evaluate("() => { window.detachedNode = LiteGraph.createNode('LayoutControlEditor'); }")
    editor_page.wait_for_render()
    assert page.evaluate(COUNT_PACK_FRAME_REQUESTS) == 0
    page.evaluate(
        {
            "undo": "app.extensionManager.command.execute('Comfy.Undo')",
            "add_node": "() => { app.graph.add(detachedNode); }",
            "open_subgraph": f"app.canvas.openSubgraph({SUBGRAPH_NODE}.subgraph, {SUBGRAPH_NODE})",
            "switch_tab": "app.extensionManager.command.execute('Workspace.PreviousOpenedWorkflow')",
        }[restore_action]
    )
    editor_page.pan_to_editor()
    assert page.evaluate(COUNT_PACK_FRAME_REQUESTS) > 0


def test_pack_causes_no_console_warning(editor_page):
    """`packWarnings` starts at page load, because the frontend logs each deprecation and internal import only once."""
    editor_page.build_workflow((IMPORT, {"text": TABLE}), (EDITOR, {}), (EXPORT, {}))
    editor_page.pan_to_editor()
    assert editor_page.run_workflow()["3"]["text"]
    assert editor_page.page.evaluate("packWarnings") == []
