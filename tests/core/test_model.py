import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, dense, random_table, random_tables

import efevi

LABELS = {
    "states": {"place": ["a", "b", "c", "d"], "weather": ["dry", "wet"]},
    "outcomes": {"sight": ["x", "y", "z"], "sound": ["hush", "roar"]},
    "actions": ["stay", "go", "jump"],
}


def changed(name, place, change):
    tables = random_tables(0) | LABELS
    tables[name][place] = change(np.array(tables[name][place]))
    return tables


def with_entry(place, value):
    def change(table):
        table[place] = value
        return table

    return change


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            changed("A", 1, with_entry((slice(None), 2), [0.5, 0.4])),
            r"Column \[place='c'\] of A\[1\].* sums to 0.9",
        ),
        (changed("A", 1, with_entry((slice(None), 2), 0)), "sums to 0,"),
        (
            changed("B", 0, with_entry((slice(None), 1, 2), 0)),
            r"place='b', action='jump'\] of B\[0\]",
        ),
        (changed("D", 1, lambda d: 0.9 * d), r"D\[1\] \('weather'\) sums to 0.9"),
        (changed("A", 1, with_entry((1, 3), -0.1)), r"-0.1 at \[sound='roar', place='d'\]"),
        (changed("B", 1, with_entry((0, 1, 0), np.nan)), "holds nan"),
        (changed("C", 0, with_entry(1, np.nan)), r"nan at \[sight='y'\]"),
        (changed("C", 0, with_entry(1, np.inf)), "holds inf"),
        (changed("C", 0, lambda c: c[:2]), r"shape \(2,\).* 3 outcomes"),
        (changed("B", 0, lambda b: b.transpose(1, 0, 2)), r"looks like \(from, to, action\)"),
        (changed("B", 0, lambda b: b[..., 0]), "no action axis"),
        (changed("A", 0, lambda a: a[:, :3]), r"A\[0\].*\(3, 3, 2\).*\(3, 4, 2\)"),
        (random_tables(0) | {"A_dependencies": [[0, 1]]}, "1 lists, but A has 2"),
        (random_tables(0) | {"A_dependencies": [[0, 2], [0]]}, "no factor 2"),
        (random_tables(0) | {"A_dependencies": [[0, 0], [0]]}, "twice"),
        (
            random_tables(0) | {"B_dependencies": [[0, 1], [1]]},
            r"B\[0\] has shape \(4, 4, 3\).*\(4, 4, 2, actions\)",
        ),
        (random_tables(0) | {"D": [np.ones(4) / 4]}, "D has 1 entries, but it needs 2"),
        (random_tables(0) | {"goal": np.full((4, 2), 2)}, "between 0 and 1"),
        (random_tables(0) | {"action_prior": [0.5, 0.5]}, r"action_prior has shape \(2,\)"),
        (random_tables(0) | {"action_mask": np.full((4, 2, 3), 0.5)}, "True and False"),
        (random_tables(0) | {"pA": [-np.ones((3, 4, 2)), None]}, r"pA\[0\] holds -1"),
        (random_tables(0) | {"actions": ["a", "a", "b"]}, "repeats a label"),
        (random_tables(0) | {"actions": ["a", "b"]}, "2 labels, but the tables have 3"),
    ],
)
def test_wrong_tables_are_refused_with_their_place(tables, message):
    with pytest.raises(ValueError, match=message):
        efevi.Model(**tables)


@pytest.mark.parametrize("actions", [2, 3])
@pytest.mark.parametrize("dependencies", [None, [[0]]])
def test_an_action_first_layout_is_recognised(actions, dependencies):
    B = random_table(np.random.default_rng(0), (3, 3, actions)).transpose(2, 1, 0)
    with pytest.raises(ValueError, match=r"looks like \(action, from, to\)"):
        efevi.Model([np.eye(3)], [B], B_dependencies=dependencies)


@pytest.mark.parametrize("A", [np.eye(2), [[["a", "b"]]], [[[1, 0], [0]]], [None]])
def test_wrong_types_are_refused(A):
    with pytest.raises(TypeError, match="A"):
        efevi.Model(A, [np.eye(2)[..., None]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (efevi.Sparse.deterministic([0, 2], 2), "index 2"),
        (efevi.Sparse([[0, 0], [0, 1]], np.full((2, 2), 0.5), 2), "twice"),
        (efevi.Sparse([[0, 1]], [[1, 0.5]], 2), "sums to 0.5"),
    ],
)
def test_wrong_sparse_tables_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        efevi.Model([table], [np.eye(2)[..., None]])


def test_a_table_past_the_limit_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.float32(1e-5), (100_000, 100_000))
    with pytest.raises(ValueError, match=r"37.3 GiB.*limit of 4 GiB"):
        efevi.Model([huge], [huge[..., None]])


def as_objects(tables):
    objects = np.empty(len(tables), object)
    objects[:] = tables
    return objects


@pytest.mark.parametrize(
    "convert",
    [lambda ts: [t.tolist() for t in ts], lambda ts: tuple(map(jnp.array, ts)), as_objects],
)
def test_every_container_gives_the_same_model(convert):
    tables = random_tables(1)
    other = efevi.Model(**tables | {name: convert(tables[name]) for name in "ABCD"})
    for ours, theirs in zip(*map(jax.tree.leaves, (efevi.Model(**tables), other)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_model_is_immutable_and_owns_its_tables():
    tables = random_tables(1)
    tables["C"] = [c.astype(np.float32) for c in tables["C"]]
    model = efevi.Model(**tables)
    tables["C"][0][:] = 7
    assert not np.any(np.asarray(model.C[0]) == 7)
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        model.C = None


def test_replace_changes_only_what_it_names_and_checks_it():
    model = efevi.Model(**random_tables(1), **LABELS)
    other = model.replace(C={"sound": {"roar": -2}}, D={"place": "c"})
    assert other.C[1].tolist() == [0, -2]
    assert other.D[0].tolist() == [0, 0, 1, 0]
    np.testing.assert_array_equal(other.C[0], model.C[0])
    with pytest.raises(ValueError, match="sums to 2"):
        model.replace(D={"weather": [1, 1]})


def test_rules_give_the_tables_whatever_the_order_of_their_arguments():
    model = efevi.from_rules(
        states={"lamp": ["off", "on"], "fuse": ["whole", "blown"]},
        outcomes={"light": ["dark", "bright"]},
        actions={"switch": ["leave", "flip"], "mend": ["no", "yes"]},
        transitions={
            "lamp": lambda switch, lamp: (
                {"off": "on", "on": "off"}[lamp] if switch == "flip" else lamp
            ),
            "fuse": lambda mend, fuse: "whole" if mend == "yes" else fuse,
        },
        observations={
            "light": lambda fuse, lamp: (
                {"bright": 0.9, "dark": 0.1} if (lamp, fuse) == ("on", "whole") else "dark"
            )
        },
        preferences={"light": {"bright": 2}},
        prior={"lamp": "off", "fuse": "blown"},
        allowed=lambda lamp, action: lamp == "off" or action[1] == "no",
    )
    np.testing.assert_allclose(model.A[0][1], [[0, 0], [0.9, 0]])
    assert model.action_mask.tolist() == [[True] * 4, [True, False, True, False]]
    assert efevi.plan(model, horizon=2).policy_labels == [("flip", "yes"), ("leave", "no")]
    belief = efevi.update(model, None, {"light": "bright"}, {"switch": "flip", "mend": "yes"})
    assert belief.named()["lamp"] == {"off": 0, "on": 1}


def test_a_rule_that_reads_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="takes 'celll'"):
        efevi.from_rules(
            states={"cell": "ab"}, outcomes={"seen": "ab"}, actions=["wait"], transitions={},
            observations={"seen": lambda celll: celll},
        )  # fmt: skip


def test_functions_give_every_reachable_state():
    def step(state, action):
        return {min(state + 1, 3): 0.75, 0: 0.25} if action == "up" else state

    model = efevi.from_functions(1, ["wait", "up"], step, lambda state: state == 3, reward=float)
    assert model.factors[0].labels == ("0", "1", "2", "3")
    assert dense(model.B[0])[:, 2, 1].tolist() == [0.25, 0, 0, 0.75]
    plan = efevi.plan(model, horizon=3)
    np.testing.assert_allclose(
        plan.action_probs, Oracle(model).enumerate(3).action_probs, atol=1e-6
    )


def test_endless_states_are_refused():
    with pytest.raises(ValueError, match="max_states=100"):
        efevi.from_functions(0, ["up"], lambda state, _: state + 1, str, max_states=100)
