"""Build a sparse model of all that a simulator's functions can reach."""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from inspect import Parameter, signature
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from efevi.errors import listing
from efevi.model.model import Model
from efevi.model.rules import chances_of
from efevi.probability.tables import Sparse, Table, rearrange

MAX_STATES = 2_000_000
_ACTION_NAMES = re.compile(r"a|u|act|move|control|command|(.*_)?action")


def from_functions(
    start: Any,
    actions: Sequence[Hashable],
    step: Callable[[Any, Any], Any],
    observe: Callable[..., Any],
    *,
    reward: Callable[..., float] | None = None,
    goal: Callable[[Any], float] | None = None,
    allowed: Callable[[Any, Any], bool] | None = None,
    max_states: int = MAX_STATES,
) -> Model:
    """Build a sparse model of every state that a simulator's functions can reach.

    States and outcomes are strings or tuples, and become the labels of one factor, ``state``,
    and one modality, ``outcome``. Any other value `x` is labelled by ``str(x)``. An action or an
    outcome that is a whole number is its own index, and so are states numbered from 0.

    Parameters
    ----------
    start : state, or dict of probabilities by state
    actions : list of labels
    step : callable
        ``step(state, action)`` gives the next state, or a dictionary of probabilities.
    observe : callable
        ``observe(state)`` gives the outcome, or a dictionary of probabilities. With two
        parameters, as in ``observe(state, action=None)``, it also gets the action that led there.
    reward : callable, optional
        ``reward(outcome)`` gives its log-preference, C. With two parameters,
        ``reward(state, action)`` instead gives what that action pays in that state.
    goal : callable, optional
        ``goal(state)`` says whether a last state meets the goal.
    allowed : callable, optional
        ``allowed(state, action)`` says whether a state has an action. `step` gets only those.
    max_states : int
        Give up past this many states, in case there is no end to them.
    """
    actions = _in_index_order(actions)
    states, outcomes = _Columns(), _Columns()
    sense, sees_action = _with_action("observe", observe)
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
                outcomes.add(sense(state, action))
            states.add(step(state, action) if allowed is None or allowed(state, action) else {})

    numbers = _state_numbers(states.values)
    order = np.argsort(numbers)
    found = [states.values[place] for place in order]
    outcome_numbers = _outcome_numbers(outcomes.values, max(max_states, MAX_STATES))
    prior = np.zeros(len(found))
    prior[numbers[list(starts)]] = list(starts.values())

    def by_action(function: Callable[[Any, Any], Any]) -> list[list[Any]]:
        return [[function(state, action) for action in actions] for state in found]

    preferences = payments = None
    if reward is not None:
        pay, pays_action = _with_action("reward", reward)
        if pays_action:
            payments = by_action(lambda *pair: pay(*pair) if not allowed or allowed(*pair) else 0)
        else:
            preferences = [np.zeros(outcome_numbers.max() + 1)]
            preferences[0][outcome_numbers] = [reward(outcome) for outcome in outcomes.values]
    return Model(
        [outcomes.table(outcome_numbers, order, *[len(actions)] * sees_action)],
        [states.table(numbers, order, len(actions))],
        preferences,
        [prior],
        A_action_dependencies=[[0] if sees_action else []],
        reward=payments,
        action_mask=allowed and by_action(allowed),
        goal=None if goal is None else [goal(state) for state in found],
        states={"state": _as_labels(found)},
        outcomes={"outcome": _outcome_labels(outcomes.values, outcome_numbers)},
        actions=_as_labels(actions),
    )


def _with_action(name: str, function: Any) -> tuple[Callable[[Any, Any], Any], bool]:
    """The function as one of a state and an action, and whether it takes the action at all."""
    try:
        _, *others = signature(function).parameters.values()
    except (TypeError, ValueError):  # A built-in function may not say.
        return function, False
    if (
        others
        and others[0].default is Parameter.empty
        and others[0].kind <= Parameter.POSITIONAL_OR_KEYWORD
    ):
        return function, True
    named = [
        p.name
        for p in others
        if p.name == "action" or (p.default is None and _ACTION_NAMES.fullmatch(p.name))
    ]
    if named:
        return lambda state, action: function(state, **{named[0]: action}), True
    if others and others[0].default is None:
        raise ValueError(
            f"It is not clear whether the parameter {others[0].name!r} of {name} is the action. "
            "If it is, name it action. If not, wrap the function in one of a single parameter."
        )
    return function, False


def _is_whole(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and float(value).is_integer()


def _refuse_numbers(what: str, values: Sequence[Any], allowed: str) -> NoReturn:
    raise ValueError(
        f"The {what} {listing(values)} cannot be their own indices, and a number always means an "
        f"index. Use {allowed}, or strings such as {str(values[0])!r}."
    )


def _in_index_order(actions: Sequence[Hashable]) -> list[Any]:
    """The actions, with each that is a whole number in the place of that number."""
    whole: list[Any] = sorted(filter(_is_whole, actions))  # type: ignore[type-var]
    if whole and not 0 <= whole[0] <= whole[-1] < len(actions):
        _refuse_numbers("actions", list(actions), f"the numbers 0 to {len(actions) - 1}")
    ordered = [action for action in actions if not _is_whole(action)]
    for action in whole:
        ordered.insert(int(action), action)
    return ordered


def _state_numbers(states: Sequence[Any]) -> np.ndarray:
    """The index of each state: itself if they are the numbers from 0, and else its place."""
    is_numbered = all(map(_is_whole, states)) and sorted(states) == list(range(len(states)))
    return np.array(states, int) if is_numbered else np.arange(len(states))


def _outcome_numbers(outcomes: Sequence[Any], limit: int) -> np.ndarray:
    """The index of each outcome. A whole number is its own, and the others follow those."""
    whole = sorted(int(outcome) for outcome in outcomes if _is_whole(outcome))
    if whole and not 0 <= whole[0] <= whole[-1] < limit:
        _refuse_numbers("outcomes", whole, f"numbers from 0 to {limit - 1:,}")
    following = itertools.count(whole[-1] + 1 if whole else 0)
    return np.array([int(o) if _is_whole(o) else next(following) for o in outcomes])


def _outcome_labels(outcomes: Sequence[Any], numbers: np.ndarray) -> list[Any]:
    labels = dict(zip(numbers.tolist(), _as_labels(outcomes), strict=True))
    return [labels.get(number, str(number)) for number in range(numbers.max() + 1)]


def _as_labels(values: Sequence[Any]) -> list[Any]:
    return [value if isinstance(value, str | tuple) else str(value) for value in values]


class _Columns:
    """The columns of a sparse table, whose values have places in the order that they appear."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._places: dict[Any, int] = {}
        self._indices: list[int] = []
        self._probs: list[float] = []
        self._lengths: list[int] = []

    def number(self, value: Any) -> int:
        place = self._places.setdefault(value, len(self.values))
        if place == len(self.values):
            self.values.append(value)
        return place

    def add(self, result: Any) -> None:
        if isinstance(result, str | tuple | int):
            self._indices.append(self.number(result))
            self._probs.append(1.0)
            self._lengths.append(1)
        else:
            chances = {value: p for value, p in chances_of(result).items() if p != 0}
            self._indices += map(self.number, chances)
            self._probs += chances.values()
            self._lengths.append(len(chances))

    def table(self, numbers: np.ndarray, order: np.ndarray, *actions: int) -> Table:
        """The table with its values renumbered, and the states of its columns in that `order`."""
        shape = (int(numbers.max()) + 1, len(order), *actions)
        table = Sparse.from_columns(self._lengths, numbers[self._indices], self._probs, shape)
        return rearrange(table, lambda part: part[:, order])
