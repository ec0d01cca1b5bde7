"""Old overrides under new ones, as `code_from` and a growing sweep combine them."""

import pytest

from snaplaunch.config.overrides import parse
from snaplaunch.config.stored import merged_app_words, not_retyped


@pytest.mark.parametrize(
    ("old", "typed", "kept"),
    [
        ("a=1 b=2", "a=3", "b=2"),
        ("+a=1", "a=3", "+a=1"),
        ("+a=1", "+a=3", ""),
        ("+a=1", "~a", "+a=1"),
        ("~a", "~a", ""),
        ("++model.width=1", "model=net", "++model.width=1"),
    ],
)
def test_an_old_override_stays_unless_a_new_one_replaces_it(old, typed, kept):
    old, typed, kept = (parse(text.split())[0] for text in (old, typed, kept))
    assert not_retyped(old, typed) == kept


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("a=1 b=2", "a=3", "b=2 a=3"),
        ("a=1 +b=2 ~c", "a=1 +b=2 ~c", "a=1 +b=2 ~c"),
        ("+a=1 ++b=2", "a=3 b=4", "+a=3 ++b=4"),
        ("+a=1 b=2", "~a", "b=2"),
        ("-cn one", "-cn two swept=1", "-cn one -cn two +swept=1"),
    ],
)
def test_an_applications_overrides_are_replaced_key_by_key(old, new, words):
    assert merged_app_words(old.split(), new.split(), ["swept"]) == words.split()
