"""The one loader: what it forgives, what it refuses, and its limits."""

import json
import time

import pytest
import yaml
from hypothesis import given, seed
from hypothesis import strategies as st

from gpusteward.config.documents import MAX_DEPTH, parse
from gpusteward.config.errors import ConfigError

VALUE = {"a": {"b": [1, True, None], "c": "http://x/*#*/"}}
FORMS = {
    "yaml": "# note\na:\n  b: [1, True, ~]  # note\n  c: http://x/*#*/\n",
    "json with tabs": json.dumps(VALUE, indent="\t"),
    "json with comments": '// x\n{\t"a": /* y */ {"b": [1, true, null], # z\n"c": "http://x/*#*/"}}',
    "json with a last comma": '{"a": {"b": [1, true, null,], "c": "http://x/*#*/"},}',
    "merged": "a: {<<: [{b: [1, true, null]}, {b: 2, c: 3}], c: 'http://x/*#*/'}",
}


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")]
)
@pytest.mark.parametrize("text", FORMS.values(), ids=list(FORMS))
def test_every_form_gives_the_same_value(text, encoding, end):
    assert parse(text.replace("\n", end).encode(encoding)) == [VALUE]


def test_what_only_looks_like_a_number_keeps_its_spelling():
    words = ["0x20B010DE", "010", "0000:01:00.0", "1.10", "1e04", "2025-13-01", "no"]
    assert parse(f"[{', '.join(words)}]") == [words]
    assert parse("{1.10: a, 1.1: b, true: c}") == [{"1.10": "a", "1.1": "b", "true": "c"}]


def test_an_anchor_serves_later_entries():
    assert parse("a: &x {b: 1, c: 2}\nd: {<<: *x, c: 3}\n")[0]["d"] == {"b": 1, "c": 3}


def test_an_anchor_can_be_redefined_and_serves_later_documents():
    assert parse("[&x 1, *x, &x 2]\n---\n[*x]") == [[1, 1, 2], [2]]


def doubling(first, line):
    return "\n".join([f"k0: &k0 {first}", *(line.format(n=n + 1, m=n) for n in range(100))])


REFUSALS = {
    "repeated key": ("a:\n- {b: 1, 'b': 2}", r"line 2: a\[0\].b is given twice"),
    "repeated key in json": ('{"a": [{"b": 1, "b": 2}]}', r"a\[0\].b is given twice"),
    "two merge keys": ("a: {<<: {b: 1}, <<: {b: 2}}", r"<<: \[\*a, \*b\]"),
    "merged number": ("a: {<<: 3}", "must be a map or a list of maps"),
    "alias of itself": ("a: &x [*x]", r"\*x refers to no anchor"),
    "tag": ("a: !!python/name:os.getcwd", "a has the tag"),
    "list as key": ("? [a]\n: b", "is not a name"),
    "half a character": ('{"a": "\\ud800"}', "not UTF-8"),
    "tab": ("a:\n\tb: 1", "line 2 has a tab"),
    "pasted from a page": ("a:\xa01\nb: 2", "line 1 has a no-break space"),
    "missing comma": ('{\n\t"a": 1 /*\n*/\n\t"b": 2}', "line 4: Expecting ','"),
    "size": ("#" * (2 << 20), "larger than 1 MiB"),
    "deep json": ("[" * 400_000, f"more than {MAX_DEPTH} deep"),
    "deep yaml": ("a: " + "[" * 400_000, f"more than {MAX_DEPTH} deep"),
    "deep by aliases": (doubling("x", "k{n}: &k{n} [*k{m}]"), f"more than {MAX_DEPTH} deep"),
    "aliases": (doubling("x", "k{n}: &k{n} [*k{m}, *k{m}]"), "100,000 values"),
    "merges": (doubling("{a: 1}", "k{n}: &k{n} {{<<: [*k{m}, *k{m}]}}"), "100,000 values"),
    "aliased text": (f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 100}]", "100,000 values"),
    "many values": (f"a: [{'1,' * 400_000}]", "100,000 values"),
    "open strings": ("{" + '"\\' * 300_000, "neither YAML nor JSON"),
}


@pytest.mark.parametrize(("text", "message"), REFUSALS.values(), ids=list(REFUSALS))
def test_a_refusal_is_quick_and_says_why(text, message):
    started = time.process_time()
    with pytest.raises(ConfigError, match=message):
        parse(text)
    assert time.process_time() - started < 3


WORDS = st.text('ab1 #:/*"\\-é', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-999, 999) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@seed(1)
@given(VALUES)
def test_what_a_library_writes_is_read_back(value):
    document = {"a": value}
    assert parse(json.dumps(document)) == parse(yaml.safe_dump(document)) == [document]
