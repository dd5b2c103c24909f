"""Reading Cassandra's format and POMDPX, and writing the first."""

import re
import tracemalloc

import numpy as np
import pytest
from oracle import Oracle, dense, random_table

import efevi
from efevi.formats.entries import ANY, Entries
from efevi.model.structure import Variable

PREAMBLE = """\
discount: 0.9  # A comment: with a colon.
values: reward
states: low mid high
actions: wait push
observations: dim bright
"""
PLAIN = "T: * identity\nO: * uniform\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="task.pomdp", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return efevi.read_pomdp(tmp_path / name)[0]

    return read


def test_every_form_of_statement(read):
    model = read(
        PREAMBLE
        + """start: 0.2 0.8 0
        T: * uniform
        T: wait identity
        T: push : low reset
        T: 1 : 1
        0 0.5
        0.5
        T:push:high:* 0 T:push:high:low 1
        O: wait
        1 0  0.5 0.5  0 1
        O: push : * uniform
        O: push : high : dim 0.25
        O: push : high : bright 0.75
        R: * : * : * : * -1
        R: push : mid : high : bright 11
        R: wait : mid : mid  4 6
        R: wait : high  0 0  0 0  1 3
        """
    )
    assert (model.factors[0].labels, model.action.labels) == (
        ("low", "mid", "high"),
        ("wait", "push"),
    )
    np.testing.assert_allclose(model.D[0], [0.2, 0.8, 0])
    np.testing.assert_allclose(model.B[0][..., 0], np.eye(3))
    np.testing.assert_allclose(model.B[0][..., 1].T, [[0.2, 0.8, 0], [0, 0.5, 0.5], [1, 0, 0]])
    np.testing.assert_allclose(model.A[0][1].T, [[0, 0.5, 1], [0.5, 0.5, 0.75]])
    np.testing.assert_allclose(model.reward, [[-1, -1], [5, -1 + 12 * 0.5 * 0.75], [3, -1]])


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: mid", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: 1 0 0", [1, 0, 0]),
        ("start include: low 2", [1, 0, 1]),
        ("start exclude: low", [0, 1, 1]),
        ("start: 0.333333 0.333333 0.333333", [1, 1, 1]),
    ],
)
def test_every_form_of_start(read, start, expected):
    model = read(f"{PREAMBLE}{start}\n{PLAIN}")
    np.testing.assert_allclose(model.D[0], np.divide(expected, sum(expected)), atol=1e-7)


def test_costs_are_negative_and_no_reading_comes_first(read):
    model = read(PREAMBLE.replace("reward", "cost") + PLAIN + "R: push : * : * : * 2")
    np.testing.assert_array_equal(model.reward, [[0, -2]] * 3)
    assert model.A_action_dependencies == ((0,),)


def test_a_file_without_observations_shows_its_state(read):
    model = read("discount: 1\nstates: 2\nactions: 1\nT: 0\n0.5 0.5 0 1\nR: 0 : * : 1 4")
    np.testing.assert_array_equal(model.A[0], np.eye(2))
    np.testing.assert_allclose(model.reward, [[2], [4]])


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\n", "latin-1")]
)
def test_a_file_reads_alike_however_it_was_saved(read, newline, encoding):
    text = f"# Écrit à la main\n{PREAMBLE}{PLAIN}R:\tpush : mid : * : * 2\n\n"
    model = read(text.replace("\n", newline), encoding=encoding)
    np.testing.assert_array_equal(model.reward, [[0, 0], [0, 2], [0, 0]])


@pytest.mark.parametrize("seed", range(20))
def test_the_last_entry_to_fit_a_cell_wins(seed):
    rng = np.random.default_rng(seed)
    shape = (3, 4, [4, 60][seed % 2])  # The second is sparse enough to be listed entry by entry.
    entries, table = Entries("T", [Variable("", size) for size in shape], 1), np.zeros(shape)
    for _ in range(15):
        index = [ANY if rng.random() < 0.4 else rng.integers(size) for size in shape]
        value = rng.random() / 100 * (index[2] != ANY)
        entries.add(index, value, 1)
        table[tuple(slice(None) if i == ANY else i for i in index)] = value
    for column in np.ndindex(shape[:2]):
        table[*column, 0] += 1 - table[column].sum()
        entries.add([*column, 0], table[*column, 0], 1)
    np.testing.assert_allclose(dense(entries.distributions()[1]), np.moveaxis(table, 2, 0))


def test_memory_follows_the_entries_that_are_not_zero(read):
    tracemalloc.start()
    model = read(
        "discount: 0.9\nstates: 50000\nactions: 2\nobservations: 50000\n"
        "T: * uniform\nT: * : * : * 0\nT: * identity\nO: * identity\nR: * : * : 7 : * 1"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.B[0].indices.shape[:2] == (1, 50000) and model.reward.sum() == 2
    assert peak < 50e6


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (PREAMBLE + PLAIN + "T: jump identity", 8, "no action 'jump'"),
        (PREAMBLE + PLAIN + "T: wait : 3 : 0 1", 8, "no state '3'"),
        (PREAMBLE + "T: wait : low\n1 0\n" + PLAIN, 6, "needs 3 numbers"),
        (PREAMBLE + PLAIN + "T: push : mid : low 0.5\nR: * : * : * : * 1", 8, "mid'.*sum to 1.5"),
        (PREAMBLE + "T: wait identity\nO: * uniform", 7, "push'.*sum to 0"),
        (PREAMBLE + PLAIN + "O: wait : low -0.5 1.5", 8, "not a probability"),
        (PREAMBLE + PLAIN + "R: * : * : * : * nan", 8, "not a finite number"),
        (PREAMBLE + PLAIN + "R: * : * : * : * 1,5", 8, "number was expected"),
        (PREAMBLE + PLAIN + "R: wait :", 8, "ends in the middle"),
        (PREAMBLE + "start: 0.5 0.5\n" + PLAIN, 6, "3 probabilities"),
        (PREAMBLE + "start exclude: 0 1 2\n" + PLAIN, 6, "no state"),
        (PREAMBLE.replace("0.9", "9"), 1, "from 0 to 1"),
        (PREAMBLE.replace("low mid", "mid mid"), 3, "must all differ"),
        (PREAMBLE.replace("low mid high", "99999999999"), 3, "4,194,304"),
        (
            PREAMBLE.replace("low mid high", "100000")
            + "T: 0 : 0 uniform\nT: * uniform\nT: 0 : 0 : 0 0",
            7,
            "past the limit",
        ),
        ("", 1, "discount"),
    ],
)
def test_an_error_names_the_file_and_the_line(read, text, line, message):
    with pytest.raises(ValueError, match=f"task.pomdp, line {line}: .*{message}"):
        read(text)


def table(variable, parents, *entries, tag="CondProb"):
    listed = "".join(
        f"<Entry><Instance>{instance}</Instance><ProbTable>{values}</ProbTable></Entry>\n"
        for instance, values in entries
    )
    listed = listed.replace("ProbTable", "ValueTable") if tag == "Func" else listed
    head = f"<Var>{variable}</Var><Parent>{parents}</Parent>"
    return f"<{tag}>{head}\n<Parameter>\n{listed}</Parameter></{tag}>\n"


def pomdpx(door_moves=(("* - -", "identity"),), door_reads="act door_0", slips="0 1 1 0"):
    """A rover in one of two rooms, and a door that it cannot see."""
    return f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<pomdpx version="1.0"><Description>Crée</Description><Discount>0.8</Discount>
<Variable>
<StateVar vnamePrev="room_0" vnameCurr="room_1" fullyObs="true"><NumValues>2</NumValues></StateVar>
<StateVar vnamePrev="door_0" vnameCurr="door_1"><ValueEnum>open shut</ValueEnum></StateVar>
<ObsVar vname="sound"><NumValues>2</NumValues></ObsVar>
<ActionVar vname="act"><ValueEnum>stay go</ValueEnum></ActionVar><RewardVar vname="pay"/>
</Variable><InitialStateBelief>
{table("room_0", "null", ("s0", "1"))}
{table("door_0", "room_0", ("s0 -", "0.3 0.7"), ("s1 -", "uniform"))}
</InitialStateBelief><StateTransitionFunction>
{table("room_1", "act room_0", ("* - -", "identity"), ("go - -", slips))}
{table("door_1", door_reads, *door_moves)}
</StateTransitionFunction><ObsFunction>
{table("sound", "room_1 door_1", ("* * -", "uniform"), ("s1 - -", "0.9 0.1 0.2 0.8"))}
</ObsFunction><RewardFunction>
{table("pay", "act door_0", ("go -", "2 -3"), tag="Func")}
{table("pay", "sound", ("o1", "10"), tag="Func")}
</RewardFunction></pomdpx>"""


def test_pomdpx_keeps_its_factors_and_adds_its_rewards(read):
    model = read(pomdpx(), "task.pomdpx", "latin-1")
    assert [(f.name, f.labels) for f in model.factors] == [
        ("room", ("s0", "s1")),
        ("door", ("open", "shut")),
    ]
    assert [m.name for m in model.modalities] == ["sound", "room"]
    assert model.A_action_dependencies == ((0,), ())
    oracle = Oracle(model)
    np.testing.assert_allclose(oracle.D, [0.3, 0.7, 0, 0], atol=1e-7)
    np.testing.assert_array_equal(oracle.B[1], np.eye(4)[[2, 3, 0, 1]])
    np.testing.assert_allclose(oracle.sensors[0][0][1], [0.5, 0.5, 0.1, 0.8], atol=1e-7)
    np.testing.assert_allclose(oracle.reward, [[5, 3], [5, 5], [1, 7], [8, 2]], atol=1e-6)


@pytest.mark.parametrize(("success", "factors"), [(1, 2), (0.75, 1)])
def test_a_variable_may_follow_the_next_value_of_one_that_is_seen(read, success, factors):
    slips = f"{1 - success} {success} {success} {1 - success}"
    model = read(pomdpx([("- -", "identity")], "room_1", slips), "task.pomdpx", "latin-1")
    assert len(model.factors) == factors
    np.testing.assert_allclose(Oracle(model).B[1][:, 1], [1 - success, 0, 0, success])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<pomdpx ", '<!DOCTYPE p [<!ENTITY a "b">]><pomdpx ', "entity 'a'"),
        ("<Parameter>\n<Entry><Instance>go -<", '<Parameter type="DD"><Entry><Instance><', "DD"),
        ("<NumValues>2</NumValues></ObsVar>", "<NumValues>9999999999</NumValues></ObsVar>", "4,1"),
        ("0.3 0.7", "0.3 0.6", "sum to 0.9"),
        ("0.3 0.7", "0.3", "needs 2 numbers"),
        (">s1 - -<", ">s2 - -<", "'s2' is not a valid"),
        ("<Parent>room_1 door_1", "<Parent>room_1 door_0", "may not depend on door_0"),
        ("<Entry><Instance>o1</Instance>", "<entry/><Entry><Instance>o1</Instance>", "<entry>"),
        ("</Discount>", "</Discont>", "not valid XML"),
    ],
)
def test_a_pomdpx_error_names_its_line(read, old, new, message):
    line = pomdpx().split(old)[0].count("\n") + 1
    with pytest.raises(ValueError, match=f"task.pomdpx, line {line}: .*{message}"):
        read(pomdpx().replace(old, new), "task.pomdpx", "latin-1")


@pytest.mark.parametrize("name", ["task.pomdp", "task.pomdpx"])
def test_a_garbled_file_is_read_or_gets_a_value_error(read, name):
    text = pomdpx() if name.endswith("x") else f"{PREAMBLE}start: mid\n{PLAIN}R: 0 : 1 : 2 3 4"
    parts, rng, refused = re.findall(r"\w+|\W", text), np.random.default_rng(0), 0
    for _ in range(300):
        garbled = list(parts)
        garbled[rng.integers(len(parts))] = rng.choice([*parts, "", "-1", "1e999", "9" * 30])
        try:
            read("".join(garbled), name, "latin-1")
        except ValueError as error:
            assert name in str(error)
            refused += 1
    assert 100 < refused < 300


def test_a_model_written_and_read_back_has_the_same_flat_tables(tmp_path):
    rng = np.random.default_rng(0)
    model = efevi.Model(
        [random_table(rng, (2, 2, 3, 2)), np.eye(3)],
        [
            random_table(rng, (2, 2, 3, 2)),
            efevi.Sparse.deterministic(rng.integers(3, size=(3, 3)), 3),
        ],
        [[1e-9, -2], None],
        [[0.25, 0.75], [0, 0.5, 0.5]],
        A_dependencies=[[0, 1], [1]],
        A_action_dependencies=[[0], []],
        B_dependencies=[[0, 1], [1]],
        reward=rng.normal(size=(3, 6)),
        reward_dependencies=[1],
        states={"door": ["wide open", "shut"], "cell": [(0, 0), (0, 1), (1, 1)]},
    )
    efevi.write_pomdp(model, tmp_path / "m.pomdp", discount=0.97)
    again, discount = efevi.read_pomdp(tmp_path / "m.pomdp")
    assert discount == 0.97 and again.factors[0].labels[1] == "wide_open-0_1"
    ours, theirs = Oracle(model), Oracle(again)
    for name in ("D", "B", "emissions"):
        np.testing.assert_allclose(getattr(theirs, name), getattr(ours, name), atol=1e-6)
    for policy in ([0, 5, 3], [4, 1, 2]):
        expected = ours.score(policy, epistemic=0)
        assert theirs.score(policy, epistemic=0) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"goal": [0, 1]}, "goal"),
        ({"C": [np.zeros((3, 2))]}, "row per step"),
        ({"C": [[0, -np.inf]]}, "model's C"),
        ({"action_mask": [[True, False], [True, True]]}, "action_mask"),
        ({"action_prior": [0.9, 0.1]}, "action_prior"),
        ({"pA": [np.eye(2)]}, "pA"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_nothing_is_lost(tmp_path, tables, message):
    (path := tmp_path / "m.pomdp").write_text("earlier")
    model = efevi.Model([np.eye(2)], [np.dstack([np.eye(2)] * 2)], **tables)
    with pytest.raises(ValueError, match=message):
        efevi.write_pomdp(model, path, discount=0.9)
    assert path.read_text() == "earlier"
