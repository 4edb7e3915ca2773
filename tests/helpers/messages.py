"""Assertions on errors and notices, by code and fields. Nothing here imports ComfyUI."""

from contextlib import contextmanager

import pytest
from layout_control.layout.errors import LayoutError


@contextmanager
def raises_layout_error(code, /, **expected_fields):
    """Assert that the block raises a `LayoutError` with this code and at least these fields."""
    with pytest.raises(LayoutError) as raised:
        yield raised
    try:
        assert raised.value.code == code, str(raised.value)
        assert {name: raised.value.fields[name] for name in expected_fields} == expected_fields
        assert str(raised.value)
    finally:
        del raised  # this frame is in the exception's traceback, and the cycle would keep a model alive


def get_notices(caplog):
    """Return each `Message` that was passed to `notify_user`, in order."""
    return [record.args[0] for record in caplog.records if str(record.msg).startswith("Layout Control: %s")]


def get_notice_codes(caplog):
    return [notice.code for notice in get_notices(caplog)]


def assert_single_notice(caplog, code, /, **expected_fields):
    """Assert that there is one notice, and that it has this code and at least these fields."""
    notices = get_notices(caplog)
    assert [notice.code for notice in notices] == [code]
    assert {name: notices[0].fields[name] for name in expected_fields} == expected_fields
