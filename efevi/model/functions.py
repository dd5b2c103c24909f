"""Build a sparse model of all that a simulator's functions can reach."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from efevi.model.model import Model
from efevi.model.rules import chances_of
from efevi.probability.tables import Sparse

MAX_STATES = 2_000_000


def from_functions(
    start: Any,
    actions: Sequence[Hashable],
    step: Callable[[Any, Any], Any],
    observe: Callable[..., Any],
    *,
    reward: Callable[..., float] | None = None,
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
        ``observe(state)`` gives the outcome, or a dictionary of probabilities. With two
        parameters, ``observe(state, action)`` also gets the action that led to the state.
    reward : callable, optional
        ``reward(outcome)`` gives its log-preference, C. With two parameters,
        ``reward(state, action)`` instead gives what that action pays in that state.
    goal : callable, optional
        ``goal(state)`` says whether a last state meets the goal.
    max_states : int
        Give up past this many states, in case there is no end to them.
    """
    states, outcomes = _Columns(), _Columns()
    sees_action, pays_action = _needs_two(observe), _needs_two(reward)
    starts = {states.number(state): chance for state, chance in chances_of(start).items()}
    for state in states.values:  # The list grows as new states are found.
        if len(states.values) > max_states:
            raise ValueError(
                f"The step function reaches more than max_states={max_states:,} states. "
                "Check that they are finite, or raise the limit."
            )
        if not sees_action:
            outcomes.add(observe(state))
        for action in actions:
            if sees_action:
                outcomes.add(observe(state, action))
            states.add(step(state, action))
    count = len(states.values)
    prior = np.zeros(count)
    prior[list(starts)] = list(starts.values())
    preferences = payments = None
    if reward is not None and pays_action:
        payments = [[reward(state, action) for action in actions] for state in states.values]
    elif reward is not None:
        preferences = [[reward(outcome) for outcome in outcomes.values]]
    return Model(
        [outcomes.table(count, len(actions)) if sees_action else outcomes.table(count)],
        [states.table(count, len(actions))],
        preferences,
        [prior],
        A_action_dependencies=[[0] if sees_action else []],
        reward=payments,
        goal=None if goal is None else [goal(state) for state in states.values],
        states={"state": _as_labels(states.values)},
        outcomes={"outcome": _as_labels(outcomes.values)},
        actions=_as_labels(actions),
    )


def _needs_two(function: Any) -> bool:
    """Whether a function has two parameters without defaults. A built-in one may not say."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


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
