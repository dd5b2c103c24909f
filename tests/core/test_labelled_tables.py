"""Tables in other libraries' containers, and numbers that could be taken for labels."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from jax.experimental.sparse import BCOO
from pymdp.distribution import Distribution, compile_model

import efevi
from efevi.probability.tables import as_dense

STILL = np.eye(2)[..., None]
SENSOR = np.array([[0.1, 0.8], [0.9, 0.2]])
NAMES = {"states": {"health": ["well", "ill"]}, "outcomes": {"test": ["pos", "neg"]}}
PIVOT = pd.DataFrame(SENSOR, ["pos", "neg"], ["well", "ill"]).sort_index().sort_index(axis=1)
BACKWARD = pd.Series({"ill": 0.25, "well": 0.75})


def same(table, expected):
    np.testing.assert_allclose(as_dense(table), expected, atol=1e-7)


@pytest.mark.parametrize(
    "table",
    [PIVOT, PIVOT.T, PIVOT.stack(), xarray.DataArray(PIVOT), [PIVOT.loc["pos"], PIVOT.loc["neg"]]],
    ids=["pivot", "transposed", "stacked", "xarray", "rows"],
)
def test_a_table_is_matched_by_its_labels(table):
    model = efevi.Model([table], [STILL], **NAMES)
    assert efevi.update(model, None, ["pos"])["health"].tolist() == pytest.approx([1 / 9, 8 / 9])


def test_a_series_is_matched_wherever_a_vector_goes():
    liking = pd.Series({"neg": 2.0, "pos": -1.0})
    model = efevi.Model(
        [SENSOR],
        [np.dstack([STILL, STILL])],
        [liking],
        [BACKWARD],
        pD=[4 * BACKWARD],
        goal=BACKWARD,
        reward=pd.DataFrame({"treat": [1, 2], "wait": [3, 4]}, ["ill", "well"]),
        action_prior=pd.Series({"treat": 0.1, "wait": 0.9}),
        actions=["wait", "treat"],
        **NAMES,
    )
    for table in (model.D[0], model.pD[0] / 4, model.goal, efevi.Simulator(model, BACKWARD).reward):
        same(table, [0.75, 0.25])
    same(model.C[0], [-1, 2])
    same(model.reward, [[4, 2], [3, 1]])
    same(model.action_prior, [0.9, 0.1])
    same(model.replace(C=[pd.DataFrame([liking, -liking])]).C[0], [[-1, 2], [1, -2]])
    same(efevi.update(model, [BACKWARD], None)["health"], [0.75, 0.25])
    same(efevi.update(model, [[0.5, 0.5]], [liking.clip(0)])["health"], [9 / 11, 2 / 11])


@pytest.mark.parametrize(
    "table",
    [PIVOT.rename(columns={"ill": "sick"}), PIVOT.set_axis([1, 2]), PIVOT.set_axis(["pos"] * 2)],
)
def test_labels_that_do_not_match_are_refused(table):
    with pytest.raises(ValueError, match=r"A\[0\].*(has the labels|twice)"):
        efevi.Model([table], [STILL], **NAMES)


def test_a_model_without_labels_takes_those_of_its_tables():
    model = efevi.Model([PIVOT], [STILL], D=[BACKWARD[::-1]])
    assert model.factors[0].labels == ("ill", "well")
    assert efevi.update(model, None, ["pos"]).named()["0"]["ill"] == pytest.approx(0.2 / 0.275)
    with pytest.raises(ValueError, match="no labels"):
        efevi.plan(efevi.Model([SENSOR], [STILL]), [BACKWARD], horizon=1)


def test_parents_with_the_same_labels_go_by_their_names():
    table = np.random.default_rng(0).dirichlet([1, 1, 1], (2, 2)).transpose(2, 0, 1)
    columns = pd.MultiIndex.from_product([["l", "r"]] * 2, names=["b", "a"])
    frame = pd.DataFrame(table.transpose(0, 2, 1).reshape(3, 4), columns=columns).iloc[::-1]
    same(efevi.Model([frame], [STILL] * 2, states=dict.fromkeys("ab", "lr")).A[0], table)


def test_tuples_that_are_labels_stay_one_axis():
    prior = pd.Series({(1, 0): 0.25, (0, 0): 0.75})
    model = efevi.Model([SENSOR], [STILL], D=[prior], states={"cell": [(0, 0), (1, 0)]})
    same(model.D[0], [0.75, 0.25])


def test_rows_of_a_dataframe_are_observations_by_name():
    model = efevi.Model([SENSOR, np.eye(2)], [STILL], outcomes={"noisy": None, "sure": None})
    trial = pd.DataFrame({"sure": [None, 1], "noisy": [0, 0]})
    same(efevi.update(model, None, trial.iloc[1])[0], [0, 1])
    same(efevi.smooth(model, trial, [0])[0], [[0, 1], [0, 1]])


MOVES = {"stay": np.eye(3), "slip": np.array([[0.1, 0, 0.5], [0.9, 0.2, 0], [0, 0.8, 0.5]])}
DENSE = np.dstack(list(MOVES.values()))
REVERSED = dict(reversed(MOVES.items()))
CELLS = list("abc")


@pytest.mark.parametrize(
    "table",
    [
        [scipy.sparse.csr_matrix(matrix) for matrix in MOVES.values()],
        {name: scipy.sparse.coo_array(matrix) for name, matrix in REVERSED.items()},
        REVERSED,
        {1: MOVES["slip"], 0: MOVES["stay"]},
        {
            name: pd.DataFrame(m, CELLS, CELLS).sample(3, random_state=ord(name[1]))
            for name, m in REVERSED.items()
        },
        BCOO.fromdense(DENSE, nse=12),
        Distribution({"x": CELLS}, {"x": CELLS, "u": list(REVERSED)}, DENSE[..., ::-1]),
    ],
)
def test_transitions_may_come_action_by_action_or_sparse(table):
    model = efevi.Model([scipy.sparse.eye(3)], [table], states={"x": CELLS}, actions=list(MOVES))
    same(model.B[0], DENSE)
    same(model.replace(B=[table]).B[0], DENSE)
    same(model.A[0], np.eye(3))


def test_matrices_by_action_name_the_actions_and_their_layout_is_checked():
    assert efevi.Model([np.eye(3)], [REVERSED]).action.labels == ("slip", "stay")
    with pytest.raises(ValueError, match="transpose each"):
        efevi.Model([np.eye(3)], [[scipy.sparse.csr_array(m.T) for m in MOVES.values()]])


def test_pymdps_distributions_bring_their_names_and_dependencies():
    described = compile_model(
        {
            "observations": {"sign": {"elements": ["x", "y"], "depends_on": ["side"]}},
            "controls": {"go": {"elements": ["stay", "flip"]}, "none": {"elements": ["noop"]}},
            "states": {
                "cell": {"elements": ["a", "b"], "depends_on": ["cell"], "controlled_by": ["go"]},
                "side": {"elements": ["l", "r"], "depends_on": ["side"], "controlled_by": ["none"]},
            },
        }
    )
    described.A["sign"].data = SENSOR
    described.B["cell"].data = np.dstack([np.eye(2), 1 - np.eye(2)])
    described.B["side"].data = STILL
    model = efevi.Model(described.A, described.B, described.C, described.D)
    belief = efevi.update(model, {"cell": "a"}, {"sign": "x"}, "flip").named()
    assert belief == {"cell": {"a": 0, "b": 1}, "side": pytest.approx({"l": 1 / 9, "r": 8 / 9})}


def test_importing_loads_no_pandas():
    code = "import sys, efevi; sys.exit('pandas' in sys.modules or 'matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def ring(observe, actions=(1, 0)):
    return efevi.from_functions(5, actions, lambda s, a: (s + 3 * a) % 7, observe, reward=float)


def test_whole_numbers_are_their_own_indices():
    model = ring(lambda state: state)
    assert efevi.update(model, [np.full(7, 1 / 7)], 2).named()["state"]["2"] == 1
    assert efevi.update(model, None, None, action=1)["state"].argmax() == 1
    same(model.C[0], np.arange(7))
    gaps = ring(lambda state: 2 * state + 1)
    assert efevi.update(gaps, [np.full(7, 1 / 7)], 5).named()["state"]["2"] == 1


def test_numbers_that_cannot_be_their_own_indices_are_refused():
    with pytest.raises(ValueError, match="actions -2, -1, 1, 2 cannot be their own indices"):
        ring(lambda state: state, [-2, -1, 1, 2])
    with pytest.raises(ValueError, match=r"outcomes -3, .*strings such as '-3'"):
        ring(lambda state: state - 3)


def test_a_number_is_not_taken_for_another_numeral():
    def build(see, **more):
        named = {"states": {"s": "ab"}, "outcomes": {"o": "123"}, "actions": ["wait"]}
        return efevi.from_rules(**named, transitions={}, observations={"o": see}, **more)

    for see, more in [(lambda: 2, {}), (lambda: "2", {"preferences": {"o": {2: 1}}})]:
        with pytest.raises(ValueError, match="The number 2 is ambiguous"):
            build(see, **more)


def test_an_action_with_a_default_is_still_given():
    sides, actions = ["left", "right"], ["listen", "left", "right"]
    coin = dict.fromkeys(sides, 0.5)

    def step(s, action=None):
        return s if action == "listen" else coin

    def hear(s, action=None):
        return {side: 0.85 if side == s else 0.15 for side in sides} if action == "listen" else coin

    def pay(s, action=None):
        return -1 if action == "listen" else -100 if action == s else 10

    by_functions = efevi.from_functions(coin, actions, step, hear, reward=pay)
    by_rules = efevi.from_rules(
        states={"s": sides},
        outcomes={"o": sides},
        actions={"door": actions},
        transitions={"s": step},
        observations={"o": hear},
        reward=pay,
    )
    for model in (by_functions, by_rules):
        plan = efevi.plan(model, horizon=5, discount=0.95, epistemic=0, planner=efevi.ClosedLoop())
        assert -plan.efe == pytest.approx(2.763, abs=1e-3)
    assert efevi.from_functions(
        coin, actions, step, lambda s, k=1: s * k
    ).A_action_dependencies == ((),)
    with pytest.raises(ValueError, match="not clear whether the parameter 'rng'"):
        efevi.from_functions(coin, actions, step, lambda s, rng=None: s)
