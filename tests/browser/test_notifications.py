"""The errors and warnings that the pack shows over the graph."""

import json
import random
import re
import uuid

import pytest
from helpers.editor_page import EXPORT, IMPORT, create_prompt
from layout_control.layout.errors import LayoutError
from playwright.sync_api import expect

from docs.queue_layouts import queue_prompt, wait_for_outputs
from tools.comfyui.workflows import load_template, retarget_to_toy_model, set_inputs

pytestmark = pytest.mark.browser

BOX, SAMPLER = "LayoutControlBox", "BoxDiffSampler"
STEP_SIZE_WARNING = re.compile(r"step_size\b.*\b0\b")


def get_messages(editor_page):
    return editor_page.notifications.locator("p")


def get_titles(editor_page):
    return editor_page.notifications.locator("strong")


def get_error_text(editor_page):
    """Return the server's message for the last run, without the backticks of its code spans."""
    return editor_page.last_execution["exception_message"].strip().replace("`", "")


def dispatch_notice(editor_page, notice):
    editor_page.page.evaluate("(notice) => app.api.dispatchCustomEvent('layout_control.notice', notice)", notice)


def create_zero_step_size_prompt():
    """BoxDiff warns when `step_size` is 0. The random seed avoids the cached results of other tests."""
    prompt = retarget_to_toy_model(load_template("boxdiff_rabbit"))
    set_inputs(prompt, ("LayoutControlTextEncode",), text="a red circle and a blue square")
    return set_inputs(prompt, step_size=0, steps=1, width=256, height=256, seed=random.randrange(2**31), method="fast")


def load_with_fixed_seed(editor_page, prompt):
    editor_page.load_prompt(prompt)
    editor_page.set_widgets(control_after_generate="fixed")


@pytest.mark.parametrize(
    ("text", "input_name"),
    [
        ("dog 0.1 0.1 0.5 0.5", "coordinates"),
        ("phrase,x0,y0,x1,y1\ndog,20,20,120,120", "width"),
        ("0 0.5 0.5 0.2 0.2", "class_names"),
    ],
    ids=["order", "size", "class_names"],
)
def test_import_error_shows_required_input_as_code(editor_page, renderer, text, input_name):
    editor_page.build_workflow((IMPORT, {"text": text}), (EXPORT, {}))
    editor_page.run_workflow()
    error = editor_page.page.locator(".lc-notification.lc-error")
    expect(error.locator("strong")).to_have_text("Layout Import")
    assert input_name in error.locator("code").all_text_contents()
    expect(error).not_to_contain_text("`")
    editor_page.save_screenshot("import_error")


def test_layout_error_subclasses_are_in_the_module_that_the_frontend_matches():
    error_types = [LayoutError]
    for error_type in error_types:
        error_types += error_type.__subclasses__()
    assert {error_type.__module__ for error_type in error_types} == {"layout_control.layout.errors"}


def test_error_shows_node_title_until_the_node_runs_again(editor_page, renderer):
    page, notifications = editor_page.page, editor_page.notifications
    html = "<img src=x onerror=alert(1)>"
    editor_page.build_workflow((BOX, {"phrase": html, "depth": "far"}), (EXPORT, {}))
    page.evaluate(
        """(title) => {
          const [box] = app.graph.nodes;
          box.title = title;
          app.graph.convertToSubgraph(new Set([box])).node.title = "Scene";
        }""",
        html,
    )
    prompt = editor_page.api_prompt
    for _ in range(2):
        editor_page.run_workflow()
        error_text = get_error_text(editor_page)
        assert html in error_text and "'far'" in error_text
        expect(get_messages(editor_page)).to_have_text([error_text])
    expect(get_titles(editor_page)).to_have_text(f"Scene › {html}")
    assert editor_page.api_prompt == prompt
    assert "'far'" not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")
    notifications.get_by_text("Show node").click()
    page.wait_for_function("app.canvas.graph !== app.rootGraph")
    editor_page.save_screenshot("error_in_subgraph")
    notifications.get_by_text("Close").click()
    expect(notifications).to_have_count(0)
    editor_page.run_workflow()
    expect(notifications).to_have_count(1)
    editor_page.set_widget(BOX, "depth", "2")
    editor_page.run_workflow()
    expect(notifications).to_have_count(0)


def test_error_raised_inside_ksampler_is_shown(editor_page, renderer):
    prompt = set_inputs(retarget_to_toy_model(load_template("boxdiff_rabbit")), steps=1)
    sampler_id, sampler = next(item for item in prompt.items() if item[1]["class_type"] == SAMPLER)
    shared_names = ("seed", "steps", "cfg", "sampler_name", "scheduler", "denoise", "negative", "latent_image")
    inputs = {name: sampler["inputs"][name] for name in shared_names}
    prompt["90"] = {"class_type": "BoxDiffApply", "inputs": sampler["inputs"]}
    # The negative conditioning has no layout.
    inputs |= {"model": ["90", 0], "positive": inputs["negative"]}
    prompt[sampler_id] = {"class_type": "KSampler", "inputs": inputs}
    for node_id, node in list(prompt.items()):
        if [sampler_id, 1] in node["inputs"].values() or [sampler_id, 2] in node["inputs"].values():
            del prompt[node_id]
    editor_page.load_prompt(prompt)
    editor_page.run_workflow()
    editor_page.save_screenshot("error_in_ksampler")
    expect(editor_page.page.locator(".lc-notification.lc-error strong")).to_have_text(["KSampler"])
    expect(get_messages(editor_page)).to_have_text([get_error_text(editor_page)])
    editor_page.load_prompt(prompt)
    expect(editor_page.notifications).to_have_count(0)


def test_error_of_quick_run_in_subgraph_keeps_backticks_in_user_text(editor_page, renderer):
    phrase, messages = "a `b` <i>c", get_messages(editor_page)
    editor_page.build_workflow((BOX, {"phrase": phrase, "depth": "far"}), (EXPORT, {}))
    editor_page.convert_to_subgraph(BOX)
    editor_page.run_with_late_response()
    expect(messages).to_contain_text([phrase])
    expect(messages.locator(":not(code)")).to_have_count(0)
    assert "b" not in messages.locator("code").all_text_contents()


def test_error_is_removed_when_its_node_is_not_in_the_next_run(editor_page, renderer):
    editor_page.build_workflow((BOX, {"phrase": "dog", "depth": "far"}), (BOX, {"phrase": renderer}), (EXPORT, {}))
    editor_page.run_workflow()
    expect(editor_page.notifications).to_have_count(1)
    editor_page.page.evaluate("app.graph.nodes[0].disconnectOutput(0)")
    editor_page.run_workflow()
    expect(editor_page.notifications).to_have_count(0)


def test_warning_survives_cached_run_and_belongs_to_its_workflow(editor_page, renderer):
    messages = get_messages(editor_page)
    text = json.dumps({"regions": [{"phrase": renderer, "box": [0, 0, 1, 1], "strenght": 0}]})
    editor_page.build_workflow((IMPORT, {"text": text}), (EXPORT, {}))
    editor_page.run_workflow()
    prompt_id = editor_page.last_execution["prompt_id"]
    notice = {"prompt_id": prompt_id, "node": "2", "message": "The layout had <b>no effect</b>."}
    for event_detail in (notice, notice, notice | {"prompt_id": "another client", "message": "Not for this page."}):
        dispatch_notice(editor_page, event_detail)
    editor_page.run_workflow()
    unknown_key_warning = re.compile(f"(?=.*{renderer})(?=.*strenght)")
    expect(messages).to_have_text([unknown_key_warning, notice["message"]])
    expect(get_titles(editor_page)).to_have_text(["Layout Import", "Layout Export"])
    editor_page.save_screenshot("warnings")

    workflow = editor_page.get_active_workflow()
    editor_page.build_workflow((IMPORT, {"text": text}), (EXPORT, {}))
    expect(messages).to_have_count(0)
    editor_page.switch_to_workflow(workflow)
    expect(messages).to_have_count(2)

    editor_page.set_widgets(file_name="other.png")
    editor_page.run_workflow()
    expect(messages).to_have_text([unknown_key_warning])
    editor_page.notifications.get_by_text("Close").click()
    editor_page.run_workflow()
    expect(messages).to_have_count(0)


def test_warning_goes_to_the_inactive_workflow_that_queued_the_prompt(editor_page, renderer):
    nodes = (BOX, {"phrase": f"late {renderer}"}), (EXPORT, {})
    editor_page.build_workflow(*nodes)
    editor_page.run_workflow()
    workflow = editor_page.get_active_workflow()
    editor_page.build_workflow(*nodes)
    dispatch_notice(editor_page, {"prompt_id": editor_page.last_execution["prompt_id"], "node": "1", "message": "Late"})
    expect(editor_page.notifications).to_have_count(0)
    editor_page.switch_to_workflow(workflow)
    expect(get_titles(editor_page)).to_have_text(["Layout Box"])


def test_cached_sampler_warnings_return_after_reload(editor_page, renderer):
    """One sampler is in the root graph, and one with another seed is in a subgraph."""
    page, messages = editor_page.page, get_messages(editor_page)
    prompt = create_zero_step_size_prompt()
    (sampler,) = (node for node in prompt.values() if node["class_type"] == SAMPLER)
    prompt["90"] = {"class_type": SAMPLER, "inputs": sampler["inputs"] | {"seed": random.randrange(2**31)}}
    prompt["91"] = {"class_type": "PreviewAny", "inputs": {"source": ["90", 0]}}
    load_with_fixed_seed(editor_page, prompt)
    editor_page.convert_to_subgraph(SAMPLER)
    editor_page.run_with_late_response()
    expect(messages).to_have_text([STEP_SIZE_WARNING] * 2)

    # The workflow is reopened explicitly, because the frontend debounces its draft storage.
    workflow = page.evaluate("async () => (await app.graphToPrompt()).workflow")
    editor_page.reload_page()
    editor_page.load_workflow(workflow)
    expect(messages).to_have_count(0)
    page.evaluate("app.api.addEventListener('execution_cached', ({ detail }) => (window.cachedIds = detail.nodes))")
    editor_page.run_workflow()
    sampler_ids = {node_id for node_id, node in editor_page.api_prompt.items() if node["class_type"] == SAMPLER}
    assert sorted(":" in node_id for node_id in sampler_ids) == [False, True]
    assert sampler_ids <= set(page.evaluate("cachedIds"))
    expect(messages).to_have_text([STEP_SIZE_WARNING] * 2)
    editor_page.save_screenshot("cached_warning")


def test_warning_of_node_cached_by_another_client_is_shown(editor_page, renderer, server):
    """Layout from Boxes is not an output node, so ComfyUI does not resend its cached `ui`."""
    box = {"x": random.randrange(100), "y": random.randrange(100), "width": 200, "height": 300}
    inputs = {"phrases": uuid.uuid4().hex, "width": 512, "height": 512, "coordinates": "x0 y0 x1 y1"}
    prompt = create_prompt(
        ("PrimitiveBoundingBox", box),
        ("LayoutControlFromBoxes", inputs | {"boxes": ["1", 0]}),
        (EXPORT, {"layout": ["2", 0]}),
    )
    editor_page.load_prompt(prompt)
    wait_for_outputs(server.address, queue_prompt(server.address, editor_page.api_prompt))
    editor_page.run_workflow()
    expect(get_messages(editor_page)).to_contain_text(["coordinates"])


def test_warning_follows_the_inputs_of_cached_results(editor_page, renderer):
    load_with_fixed_seed(editor_page, create_zero_step_size_prompt())
    for step_size in (0, 10, 0, 10):
        editor_page.set_widget(SAMPLER, "step_size", step_size)
        editor_page.run_workflow()
        expect(get_messages(editor_page)).to_have_text([STEP_SIZE_WARNING] if step_size == 0 else [])


def test_partial_execution_keeps_messages_of_other_nodes(editor_page, renderer):
    text = json.dumps({"regions": [{"phrase": "dog", "box": [0, 0, 1, 1], "strenght": 0}]})
    editor_page.build_workflow(
        (IMPORT, {"text": text}), (EXPORT, {}), (BOX, {"phrase": "", "depth": "x"}), (EXPORT, {})
    )
    for target_id, expected_titles in (("2", ["Layout Import"]), ("4", ["Layout Box", "Layout Import"])):
        editor_page.page.evaluate("(id) => app.queuePrompt(0, 1, [id])", target_id)
        expect(get_titles(editor_page)).to_have_text(expected_titles, timeout=60000)


def test_clear_workflow_removes_messages(editor_page, renderer):
    editor_page.build_workflow((IMPORT, {}), (EXPORT, {}))
    editor_page.run_workflow()
    expect(get_messages(editor_page)).to_have_count(1)
    editor_page.set_setting("Comfy.ConfirmClear", False)
    editor_page.execute_command("Comfy.ClearWorkflow")
    expect(get_messages(editor_page)).to_have_count(0)
