import codecs
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.config.files import read_frozen, read_mapping, to_yaml

TEXTS = {
    "yaml": "name: Zoë 数据\ntraining:\n  lr: 1e-3\n",
    "json": '{\n\t"name": "Zoë 数据",\n\t"training": {"lr": 1e-3}\n}\n',
}
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "trailing tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def read(folder, content, suffix="yaml"):
    path = folder / f"settings.{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_mapping(path)


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, suffix, way):
    content = SAVED_AS[way](TEXTS[suffix])
    assert read(tmp_path, content, suffix) == {"name": "Zoë 数据", "training": {"lr": 0.001}}


@pytest.mark.parametrize("suffix", TEXTS)
def test_an_empty_file_sets_nothing(tmp_path, suffix):
    assert read(tmp_path, "\n", suffix) == {}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("007", "007"),
        ("010", "010"),
        ("01:30:00", "01:30:00"),
        ("1-0", "1-0"),
        ("2026-01-02", "2026-01-02"),
        ("1_000", 1000),
    ],
)
def test_a_scalar_means_what_it_means_on_the_command_line(project, plan, written, value):
    project.write("given.yaml", f"+in_file: {written}")
    tree = plan("config_file=given.yaml", f"+typed={written}").runs[0].config.tree
    assert repr(tree["in_file"]) == repr(tree["typed"]) == repr(value)


def test_blanks_in_a_block_and_keys_that_are_numbers_are_as_under_hydra(tmp_path):
    text = "prompt: |-\n  Answer: \nweights: {-1: a, 0.5: b, 2: c, '3': d}\n"
    assert read(tmp_path, text) == OmegaConf.to_container(OmegaConf.create(text))
    assert read(tmp_path, text)["prompt"] == "Answer: "


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (
            "a: 1\ntime: 12:00:00\n",
            "yaml",
            'line 2: YAML reads 12:00:00 as the number 43200. Write "12:00:00"',
        ),
        ("a: 1\nb: 2\na: 3\n", "yaml", "line 3: a is already set on line 1"),
        ('{"a": 1,\n"a": 2}', "json", "line 2: a is set twice"),
        ("a:\n\tb: 1\n", "yaml", "line 2: YAML does not allow a tab here"),
        ('{"a": 1,\n}', "json", "line [12]: "),
        ("a: 1\nb: caf\xe9\n".encode("latin-1"), "yaml", "line 2: byte 0xe9 is not UTF-8"),
        ("- a\n- b\n", "yaml", "line 1: expected `key: value` pairs"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, content, suffix, message):
    with pytest.raises(Refusal, match=f"settings.{suffix}, {message}"):
        read(tmp_path, content, suffix)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (LAUGHS, "yaml", "with aliases expanded"),
        ("a: &a [*a]", "yaml", "with aliases expanded"),
        ("a: " + "[" * 50_000 + "]" * 50_000, "yaml", "deeper than 32"),
        ('{"a": ' + "[" * 50_000 + "]" * 50_000 + "}", "json", "deeper than 32"),
        ("a: " + "x" * 2_000_000, "yaml", "larger than 1.0 MB"),
    ],
    ids=["aliases", "cycle", "nested yaml", "nested json", "size"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, content, suffix, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, content, suffix)


TRICKY = st.sampled_from(["007", "1e5", "1234e56", "no", "12:00:00", "${HOME}", "null", "~", ""])


@given(
    st.dictionaries(
        st.text(min_size=1),
        TRICKY | st.text() | st.integers() | st.floats(allow_nan=False),
        min_size=1,
    )
)
def test_a_frozen_config_reads_back_as_it_was_written(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "frozen.yaml"
    path.write_text(to_yaml(tree))
    assert read_frozen(path) == tree


def test_a_package_line_may_follow_the_start_of_the_document(project, plan):
    project.write("configs/training/named.yaml", "---\n# @package _global_\nexp_suffix: named")
    assert plan("script=plain.py", "training=named").runs[0].config.settings.exp_suffix == "named"


@pytest.mark.parametrize(("name", "text"), [("a.json", ""), ("a.yaml", "# lr: {}\n")])
def test_an_empty_config_file_is_refused(project, plan, name, text):
    project.write(name, text)
    with pytest.raises(Refusal, match=r"is empty.\n.*write \{\}"):
        plan(f"config_file={name}")
    project.write(name, "{}")
    plan(f"config_file={name}")


def test_a_run_is_launched_and_read_without_libyaml(project):
    hide = "import runpy, sys; sys.modules['yaml._yaml'] = None"
    start = "runpy.run_module('snaplaunch', run_name='__main__')"
    project.program = [sys.executable, "-c", f"{hide}; {start}"]
    project.launch("script=plain.py", "training.lr=1e-3")
    assert "Config: the same" in project.call("diff", project.run().name).out
