"""Sends notices to the user from inside any node, such as core's KSampler, and inspects the running prompt."""

import logging
import sys
from typing import Any, NamedTuple

from comfy_execution.utils import get_executing_context

from ...layout.messages import Message

NOTICE_EVENT = "layout_control.notice"
HISTORY_KEY = "layout_control_notices"


def get_prompt_server() -> Any:
    """Return ComfyUI's `PromptServer`, or None when a script loads the pack."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


class RunningNode(NamedTuple):
    prompt_id: str
    node_id: str
    prompt: dict[str, Any]
    """The graph, in API format."""
    extra_data: dict[str, Any]
    """ComfyUI stores this object in the history, at `prompt[3]`."""


def get_running_node() -> RunningNode | None:
    """Return the executing node and its prompt, or None outside a server's prompt.

    This is the only reader of ComfyUI's queue entries. `io.Hidden.prompt` cannot replace it: it is empty in
    `fingerprint_inputs`, and unavailable to code that runs inside another pack's or core's sampler node.
    """
    if (server := get_prompt_server()) and (context := get_executing_context()):
        running_entries, _ = server.prompt_queue.get_current_queue_volatile()
        for _, prompt_id, prompt, extra_data, *_ in running_entries:
            if prompt_id == context.prompt_id:
                return RunningNode(prompt_id, context.node_id, prompt, extra_data)
    return None


def notify_user(message: Message) -> None:
    """Show `message` on the running node, and add it to the log and the history. A node's repeats are dropped."""
    if running := get_running_node():
        notice = {"node": running.node_id, "message": str(message)}
        sent_notices = running.extra_data.setdefault(HISTORY_KEY, [])
        if notice in sent_notices:
            return
        sent_notices.append(notice)
        client_id = running.extra_data.get("client_id")
        get_prompt_server().send_sync(NOTICE_EVENT, {"prompt_id": running.prompt_id, **notice}, client_id)
    logging.warning("Layout Control: %s", message)


def is_output_connected(output_index: int) -> bool:
    """Return whether any node is linked to this output of the running node, or True if that is unknown."""
    running = get_running_node()
    if not running or running.node_id not in running.prompt:
        return True
    return any([running.node_id, output_index] in node["inputs"].values() for node in running.prompt.values())
