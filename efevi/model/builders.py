"""Build a model from plain Python functions, with no axis order to remember."""

import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from efevi.errors import check_memory, listing
from efevi.model.model import Model
from efevi.model.structure import Variable, position, variables
from efevi.probability.tables import Sparse

Rule = Callable[..., Any]
MAX_STATES = 2_000_000


def from_rules(
    *,
    states: Mapping[str, Sequence[Hashable]],
    outcomes: Mapping[str, Sequence[Hashable]],
    actions: Sequence[Hashable] | Mapping[str, Sequence[Hashable]],
    transitions: Mapping[str, Rule],
    observations: Mapping[str, Rule],
    preferences: Mapping[str, Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    goal: Rule | None = None,
    allowed: Rule | None = None,
    **options: Any,
) -> Model:
    """Build a factored model from rules over labels.

    The parameter names of a rule are the factors and controls that it depends on. It returns a
    label, or a dictionary of probabilities by label.

    Parameters
    ----------
    states, outcomes : dict
        The labels of each factor and modality.
    actions : list or dict
        The labels of one control named ``action``, or of each control by name.
    transitions : dict
        A rule for the next value of each factor. A factor without one never changes.
    observations : dict
        A rule for the outcome of each modality.
    preferences, prior : dict, optional
        C and D by name, such as ``{"feedback": {"correct": 3}}`` and ``{"cell": "start"}``.
    goal : callable, optional
        Whether, or how probably, a last state meets the goal.
    allowed : callable, optional
        Whether a state allows an action. It takes factors and ``action``, the joint action.
    **options
        Further keywords of `Model`.
    """
    actions = actions if isinstance(actions, Mapping) else {"action": actions}
    factors, modalities, controls = (
        variables(keyword, named, [len(labels) for labels in named.values()])
        for keyword, named in (("states", states), ("outcomes", outcomes), ("actions", actions))
    )
    for name in transitions:
        position(factors, name, "factor")
    if set(observations) != set(outcomes):
        raise ValueError(
            f"observations has rules for {listing(list(observations))}, "
            f"but the modalities are {listing(list(outcomes))}."
        )

    A, A_parents, B, B_parents, drivers = [], [], [], [], []
    for modality in modalities:
        parents, _ = _inputs(observations[modality.name], factors, ())
        A.append(_tabulate(observations[modality.name], parents, modality))
        A_parents.append(_names(parents))
    for factor in factors:
        rule = transitions.get(factor.name)
        parents, moves = _inputs(rule, factors, controls) if rule else ([factor], [])
        B.append(_tabulate(rule, parents + moves, factor) if rule else np.eye(factor.size))
        B_parents.append(_names(parents))
        drivers.append(_names(moves))
    if goal is not None:
        parents, _ = _inputs(goal, factors, ())
        options.update(goal=_tabulate(goal, parents), goal_dependencies=_names(parents))
    if allowed is not None:
        options["mask_dependencies"] = _names(_inputs(allowed, factors, [Variable("action", 0)])[0])
    model = Model(
        A,
        B,
        preferences,
        prior,
        A_dependencies=A_parents,
        B_dependencies=B_parents,
        B_action_dependencies=drivers,
        states=states,
        outcomes=outcomes,
        actions=actions,
        **options,
    )
    if allowed is None:
        return model
    parents = [factors[f] for f in model.structure.mask_dependencies]
    return model.replace(action_mask=_tabulate(allowed, [*parents, model.action]))


def _names(named: Sequence[Variable]) -> list[str]:
    return [variable.name for variable in named]


def _inputs(
    rule: Rule, factors: Sequence[Variable], controls: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """The factors and the controls that a rule takes."""
    wanted = list(inspect.signature(rule).parameters)
    known = _names([*factors, *controls])
    for name in wanted:
        if known.count(name) != 1:
            raise ValueError(
                f"The rule {getattr(rule, '__name__', rule)} takes {name!r}, which must name "
                f"exactly one of {listing(known)}."
            )
    return [f for f in factors if f.name in wanted], [c for c in controls if c.name in wanted]


def _chances(result: Any) -> Mapping[Any, float]:
    return result if isinstance(result, Mapping) else {result: 1.0}


def _tabulate(rule: Rule, inputs: Sequence[Variable], output: Variable | None = None) -> np.ndarray:
    """The number that a rule returns for each input, or its distribution over `output`."""
    sizes = [variable.size for variable in inputs]
    shape = [output.size, *sizes] if output else sizes
    check_memory("A rule's table", 8 * math.prod(shape), "Use efevi.from_functions.")
    table = np.zeros(shape)
    for place in itertools.product(*map(range, sizes)):
        result = rule(**{v.name: v.label(index) for v, index in zip(inputs, place, strict=True)})
        if output is None:
            table[place] = result
            continue
        for label, chance in _chances(result).items():
            table[(output.index(label), *place)] += chance
    return table


def from_functions(
    start: Any,
    actions: Sequence[Hashable],
    step: Callable[[Any, Any], Any],
    observe: Callable[[Any], Any],
    *,
    reward: Callable[[Any], float] | None = None,
    goal: Callable[[Any], float] | None = None,
    max_states: int = MAX_STATES,
) -> Model:
    """Build a sparse model of every state that a simulator's functions can reach.

    States and outcomes are strings or tuples, and become the labels of one factor, ``state``,
    and one modality, ``outcome``. Any other value `x` is labelled by ``str(x)``.

    Parameters
    ----------
    start : state, or dict of probabilities by state
    actions : list of labels
    step : callable
        ``step(state, action)`` gives the next state, or a dictionary of probabilities.
    observe : callable
        ``observe(state)`` gives the outcome, or a dictionary of probabilities.
    reward : callable, optional
        ``reward(outcome)`` gives its log-preference, C.
    goal : callable, optional
        ``goal(state)`` says whether a last state meets the goal.
    max_states : int
        Give up past this many states, in case there is no end to them.
    """
    states, outcomes = _Columns(), _Columns()
    starts = {states.number(state): chance for state, chance in _chances(start).items()}
    for state in states.values:  # The list grows as new states are found.
        if len(states.values) > max_states:
            raise ValueError(
                f"The step function reaches more than max_states={max_states:,} states. "
                "Check that they are finite, or raise the limit."
            )
        outcomes.add(observe(state))
        for action in actions:
            states.add(step(state, action))
    count = len(states.values)
    prior = np.zeros(count)
    prior[list(starts)] = list(starts.values())
    return Model(
        [outcomes.table(count)],
        [states.table(count, len(actions))],
        None if reward is None else [[reward(outcome) for outcome in outcomes.values]],
        [prior],
        goal=None if goal is None else [goal(state) for state in states.values],
        states={"state": _as_labels(states.values)},
        outcomes={"outcome": _as_labels(outcomes.values)},
        actions=_as_labels(actions),
    )


def _as_labels(values: Sequence[Any]) -> list[Any]:
    return [value if isinstance(value, str | tuple) else str(value) for value in values]


class _Columns:
    """The columns of a sparse table, which numbers values as they first appear."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._indices: list[int] = []
        self._probs: list[float] = []
        self._lengths: list[int] = []

    def number(self, value: Any) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def add(self, result: Any) -> None:
        if isinstance(result, dict):
            chances = {value: chance for value, chance in result.items() if chance != 0}
            self._indices += map(self.number, chances)
            self._probs += chances.values()
            self._lengths.append(len(chances))
        else:
            self._indices.append(self.number(result))
            self._probs.append(1.0)
            self._lengths.append(1)

    def table(self, *parents: int) -> Sparse:
        used = np.arange(max(1, *self._lengths)) < np.array(self._lengths)[:, None]
        indices, probs = np.zeros(used.shape, np.int32), np.zeros(used.shape)
        indices[used], probs[used] = self._indices, self._probs
        return Sparse(
            indices.T.reshape(-1, *parents), probs.T.reshape(-1, *parents), len(self.values)
        )
