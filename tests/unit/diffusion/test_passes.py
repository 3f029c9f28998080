import argparse
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.api.command_line import parse_command_line, to_command_line
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.loop.passes import pack_passes


def parser():
    made = argparse.ArgumentParser()
    made.add_argument("--on", action="store_true")
    made.add_argument("--either", action=argparse.BooleanOptionalAction, default=True)
    made.add_argument("--many", nargs="+", type=int, default=[])
    made.add_argument("--json-value", type=json.loads)
    made.add_argument("--some-text", default="unset")
    return made


@given(
    st.fixed_dictionaries(
        {
            "on": st.booleans(),
            "either": st.booleans(),
            "many": st.lists(st.integers(0, 99), max_size=3),
            "json_value": st.dictionaries(st.text(max_size=4), st.none() | st.booleans() | st.lists(st.integers())),
            "some_text": st.text(max_size=8).filter(lambda text: text != "--"),
        }
    )
)
def test_options_survive_the_command_line(options):
    assert vars(parse_command_line(parser(), to_command_line(options, parser()))) == options


def test_none_leaves_the_default_and_a_bad_value_raises():
    assert to_command_line({"some_text": None, "on": None}, parser()) == []
    with pytest.raises(InputError, match="must be true or false"):
        to_command_line({"on": "yes"}, parser())
    with pytest.raises(InputError, match="--many: invalid int"):
        parse_command_line(parser(), to_command_line({"many": ["a"]}, parser()))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 600)), max_size=30), st.integers(1, 3000))
def test_each_row_is_in_one_pass_within_the_limits(shapes, max_tokens):
    rows = [SimpleNamespace(kind=kind, length=length) for kind, length in shapes]
    passes = list(pack_passes(rows, max_tokens))
    assert sorted(id(row) for batch in passes for row in batch) == sorted(map(id, rows))
    for batch in passes:
        tokens = len(batch) * max(row.length for row in batch)
        assert len({(row.kind, row.length) for row in batch}) == 1
        assert len(batch) == 1 or tokens <= max_tokens


@pytest.mark.parametrize(("group", "sizes"), [(1, [1, 1]), (11, [11, 11]), (40, [31, 9, 31, 9])])
def test_rows_of_one_length_fill_their_passes(group, sizes):
    rows = [SimpleNamespace(kind=0, length=length) for length in (1054, 1030) for _ in range(group)]
    assert [len(batch) for batch in pack_passes(rows, 32_768)] == sizes
