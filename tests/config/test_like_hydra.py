"""Generated config trees and overrides compose as in `hydra.compose`, or both refuse."""

import shutil
import warnings

import hydra
import yaml
from hypothesis import event, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.config.overrides import parse
from snaplaunch.config.schema import defaults
from snaplaunch.launcher.request import Project

NAMES = st.sampled_from("abc")
SCALARS = st.sampled_from([0, 4, -1.5, True, None, "x", "Answer: ", "two\nlines ", "${a}", "???"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(NAMES | st.sampled_from([-1, 1, 0.5]), inner, max_size=2)
    ),
    max_leaves=4,
)
SAFE = VALUES.filter(lambda value: "${" not in str(value) and "???" not in str(value))
CONTENT = st.fixed_dictionaries({"a": SAFE}, optional={"b": SAFE, "c": VALUES})
OPTIONS = ["db/x", "db/y", "db/base", "db/part/x", "db/part/y", "dataset/x", "dataset/y", "more/x"]
OWN_DEFAULTS = {"db/x": ["base", {"part": "x"}], "db/y": [{"part": "y"}, "_self_", "base"]}
DEFAULTS = st.lists(
    st.sampled_from(["dataset/y", {"db@a": "y"}, "more/x"]), unique_by=str, max_size=2
).flatmap(lambda some: st.permutations([*some, {"db": "x"}, {"dataset": "x"}, "_self_"]))
KEYS = st.builds(
    str.__add__,
    st.sampled_from(["", "", "db.", "db.part."]),
    st.builds(str.__add__, NAMES, st.sampled_from(["", "", "", ".a", ".0", ".1", ".1.b"])),
)
TYPED = st.sampled_from(
    ["4", "1e-3", "null", "x", "'a b'", "[1,[2]]", "{a:1}", "{c:{b:2}}", "${a}"]
)
LINES = st.one_of(
    st.builds("{}{}={}".format, st.sampled_from(["", "+", "++", "++", "~"]), KEYS, TYPED),
    st.builds("~{}".format, KEYS),
    st.sampled_from(["db=y", "db=z", "db/part=y", "dataset=y", "+db@b=x", "~db", "~db=y"]),
)


def ours(folder, lines):
    try:
        tree = Project(folder, folder).composer.compose(parse(lines)[0]).config().tree
    except Refusal as refusal:
        return refusal
    own = {key: value for key, value in tree.items() if key not in defaults()}
    data = {key: value for key, value in tree["dataset"].items() if key in "abc"}
    return {**own, "dataset": data}


def hydras(folder, lines):
    version = {"version_base": None} if hydra.__version__.startswith("1.3.") else {}
    try:
        with hydra.initialize_config_dir(str(folder / "configs"), **version):
            config = hydra.compose("plain", lines)
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except Exception as error:
        return error


@settings(max_examples=120)
@given(
    st.fixed_dictionaries(dict.fromkeys(["config", *OPTIONS], CONTENT)),
    DEFAULTS,
    st.booleans(),
    st.lists(LINES, max_size=3, unique_by=lambda line: line.lstrip("+~").partition("=")[0]),
)
def test_the_values_are_the_same_or_both_refuse(tmp_path_factory, files, listed, is_global, lines):
    folder = tmp_path_factory.getbasetemp() / "like_hydra"
    shutil.rmtree(folder, ignore_errors=True)
    files["plain"] = {"defaults": listed, **files["config"]}
    files["config"] = {"defaults": ["snaplaunch", *listed], **files["config"]}
    for name, content in files.items():
        own = {"defaults": OWN_DEFAULTS[name]} if name in OWN_DEFAULTS else {}
        header = "# @package _global_\n" if is_global and name == "more/x" else ""
        path = folder / f"configs/{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + yaml.safe_dump({**own, **content}, sort_keys=False))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got, expected = ours(folder, lines), hydras(folder, lines)
    event("both refuse" if isinstance(expected, Exception) else "the same values")
    if isinstance(expected, Exception):
        assert isinstance(got, Refusal), expected
    else:
        assert got == expected
