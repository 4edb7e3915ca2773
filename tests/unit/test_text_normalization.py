"""Phrase comparison keys."""

import pytest
from layout_control.layout.text_normalization import normalize_phrase


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "a rose wine"), ({"keep_accents": True}, "a rosé wine"), ({"keep_underscores": True}, "a rose_wine")],
)
def test_normalize_phrase_folds_case_accents_and_separators(options, expected):
    assert normalize_phrase(" A \tRosé_Wine ", **options) == expected
