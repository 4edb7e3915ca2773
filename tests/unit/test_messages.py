"""The formatting of messages, and the rules that every `Message` and `LayoutError` in the pack follows."""

import ast
import pickle
import re
from collections import defaultdict
from string import Formatter

import pytest
from layout_control.layout import errors
from layout_control.layout.errors import LayoutError, error_context
from layout_control.layout.messages import MAX_LISTED_ITEMS, MAX_VALUE_LENGTH, Message, format_list

from tools.paths import ROOT

ERROR_TYPE_NAMES = {
    name for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, LayoutError)
}


@pytest.fixture(scope="module")
def message_calls():
    """Every construction of a message or an error in the pack, by source location."""
    paths = [path for package in ("layout", "nodes", "patches") for path in (ROOT / package).rglob("*.py")]
    calls = {
        f"{path.relative_to(ROOT)}:{node.lineno}": node
        for path in paths
        if path != ROOT / "layout" / "errors.py"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in {"Message", *ERROR_TYPE_NAMES}
    }
    assert len(calls) > 100
    return calls


def test_message_calls_have_a_literal_code_and_template(message_calls):
    for location, call in message_calls.items():
        assert [type(argument) for argument in call.args] == [ast.Constant, ast.Constant], location
        assert re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", call.args[0].value), location


def test_message_calls_pass_exactly_the_template_fields(message_calls):
    for location, call in message_calls.items():
        expected = {name for _, name, _, _ in Formatter().parse(call.args[1].value) if name and name[0] != "@"}
        if call.func.id == "AmbiguousInputError":
            expected.add("needs")
        assert {keyword.arg for keyword in call.keywords} == expected, location


def test_each_code_has_one_template(message_calls):
    templates = defaultdict(set)
    for call in message_calls.values():
        templates[call.args[0].value].add(call.args[1].value)
    assert {code: variants for code, variants in templates.items() if len(variants) > 1} == {}


def test_format_leaves_user_text_unchanged():
    phrase = "{@width} {0} `width`"
    message = Message("example", "{phrase!r} needs {@width}.", phrase=phrase)
    assert str(message) == f"{phrase!r} needs `width`."
    assert message.format({"width": "--canvas"}) == f"{phrase!r} needs --canvas."


def test_format_applies_labels_to_nested_messages():
    remedy = Message("remedy", "Set {@width} to {limit:,}.", limit=16384)
    assert Message("cause", "Too wide. {remedy}", remedy=remedy).format({"width": "W"}) == "Too wide. Set W to 16,384."


def test_format_truncates_long_values():
    text = str(Message("example", "{value!r}", value="x" * 1000))
    assert len(text) == MAX_VALUE_LENGTH
    assert text.endswith("...")


def test_format_list_quotes_distinct_items():
    assert format_list(["dog", "cat", "dog"]) == "'dog', 'cat'"


@pytest.mark.parametrize(("omitted_count", "expected_suffix"), [(0, ""), (1, " and 1 more"), (1000, " and 1,000 more")])
def test_format_list_counts_omitted_items(omitted_count, expected_suffix):
    items = [str(index) for index in range(MAX_LISTED_ITEMS + omitted_count)]
    assert format_list(items, str) == ", ".join(items[:MAX_LISTED_ITEMS]) + expected_suffix


def test_error_context_adds_locations_without_changing_a_shared_message():
    shared = Message("example", "The count is {count}.", count=3)
    with pytest.raises(LayoutError) as raised, error_context("a.json"), error_context("Line 2"):
        raise LayoutError.from_message(shared)
    assert (raised.value.code, raised.value.fields) == ("example", {"count": 3})
    assert str(raised.value) == "a.json: Line 2: The count is 3."
    assert shared.locations == ()


def test_error_survives_pickling():
    error = LayoutError("example", "The count is {count}.", count=3)
    assert pickle.loads(pickle.dumps(error)).message == error.message
