"""Build a model from rules over labels, with no axis order to remember."""

import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from efevi.errors import check_memory, check_type, listing
from efevi.model.containers import is_pandas
from efevi.model.model import Model
from efevi.model.structure import Variable, joint_variable, position, variables
from efevi.model.validation import NO_NEXT_STATE, NO_TIME

Rule = Callable[..., Any]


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
    reward: Rule | None = None,
    allowed: Rule | None = None,
    **options: Any,
) -> Model:
    """Build a factored model from rules over labels.

    The parameter names of a rule are the factors and controls that it depends on. It returns a
    label, or a dictionary of probabilities by label. It may take ``action``, which is the joint
    action unless a control has that name. Any other parameter needs a default.

    Parameters
    ----------
    states, outcomes : dict
        The labels of each factor and modality.
    actions : list or dict
        The labels of one control named ``action``, or of each control by name.
    transitions : dict
        A rule for the next value of each factor. A factor without one never changes.
    observations : dict
        A rule for the outcome of each modality. A control that it takes is that of the last action.
    preferences, prior : dict, optional
        C and D by name, such as ``{"feedback": {"correct": 3}}`` and ``{"cell": "start"}``.
    goal : callable, optional
        Whether, or how probably, a last state meets the goal.
    reward, allowed : callable, optional
        What an action pays in a state, and whether the state allows it. A transition rule
        may return None for an action that is not allowed.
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

    sensors = [
        _Rule(f"observations[{m.name!r}]", observations[m.name], factors, controls)
        for m in modalities
    ]
    moves = {
        name: _Rule(f"transitions[{name!r}]", rule, factors, controls)
        for name, rule in transitions.items()
        if rule is not None
    }
    A = [rule.distributions(modality) for rule, modality in zip(sensors, modalities, strict=True)]
    has_mask = allowed is not None or options.get("action_mask") is not None
    B = [
        moves[f.name].distributions(f, has_mask) if f.name in moves else _unchanging(f)
        for f in factors
    ]
    if goal is not None:
        rule = _Rule("goal", goal, factors)
        options.update(goal=rule.numbers(), goal_dependencies=_names(rule.parents))
    for table, title, function in (
        ("reward", "reward", reward),
        ("action_mask", "allowed", allowed),
    ):
        if function is not None:
            rule = _rule_on_actions(title, function, factors, controls)
            options[table] = _by_joint_action(rule, controls)
            options[f"{table.removeprefix('action_')}_dependencies"] = _names(rule.parents)
    return Model(
        A,
        B,
        preferences,
        prior,
        A_dependencies=[_names(rule.parents) for rule in sensors],
        A_action_dependencies=[_names(rule.controls) for rule in sensors],
        B_dependencies=[_names(moves[f.name].parents if f.name in moves else [f]) for f in factors],
        B_action_dependencies=[
            _names(moves[f.name].controls if f.name in moves else []) for f in factors
        ],
        states=states,
        outcomes=outcomes,
        actions=actions,
        **options,
    )


def _rule_on_actions(
    title: str, function: Rule, factors: Sequence[Variable], controls: Sequence[Variable]
) -> "_Rule":
    rule = _Rule(title, function, factors, controls)
    if "action" in _names(rule.controls) and sum(control.size > 1 for control in controls) > 1:
        raise ValueError(
            "In reward and allowed, action means the joint action, but one of several controls "
            "has that name too. Rename the control."
        )
    return rule


def _by_joint_action(rule: "_Rule", controls: Sequence[Variable]) -> np.ndarray:
    """The numbers of a rule, with an axis for each factor that it reads and one for the action."""
    states, sizes = ([variable.size for variable in named] for named in (rule.parents, controls))
    check_memory(rule.title, 8 * math.prod(states + sizes), "Use fewer controls.")
    table = rule.numbers().reshape(states + [c.size if c in rule.controls else 1 for c in controls])
    return np.broadcast_to(table, states + sizes).reshape(*states, -1)


def state_table(title: str, function: Rule, factors: Sequence[Variable]) -> np.ndarray:
    """The number that a rule gives each joint state, with one axis per factor."""
    rule, sizes = _Rule(title, function, factors), [factor.size for factor in factors]
    check_memory(title, 8 * math.prod(sizes), "Write an Environment of your own.")
    aligned = rule.numbers().reshape([f.size if f in rule.parents else 1 for f in factors])
    return np.broadcast_to(aligned, sizes)


def chances_of(result: Any) -> Mapping[Any, float]:
    """A value that is certain, or a dictionary or Series of probabilities, as a dictionary."""
    if is_pandas(result):
        return dict(result.items())
    return result if isinstance(result, Mapping) else {result: 1.0}


def _unchanging(factor: Variable) -> np.ndarray:
    check_memory(f"The table of {factor.name!r}", 8 * factor.size**2, "Use efevi.from_functions.")
    return np.eye(factor.size)


def _names(named: Sequence[Variable]) -> list[str]:
    return [variable.name for variable in named]


class _Rule:
    """A user's function, whose parameter names are the factors and controls that it reads."""

    def __init__(
        self,
        title: str,
        function: Rule,
        factors: Sequence[Variable],
        controls: Sequence[Variable] = (),
    ) -> None:
        check_type(title, function, Callable, "a function of the factors that it reads")
        wanted, known = inspect.signature(function).parameters, _names([*factors, *controls])
        self.joint_action = None
        if controls and "action" in wanted and "action" not in known:
            self.joint_action, known = joint_variable(controls), [*known, "action"]
        for name, parameter in wanted.items():
            has_default = parameter.default is not parameter.empty
            if known.count(name) > 1 or not (name in known or has_default):
                raise ValueError(
                    f"The rule {title} takes {name!r}, which must name exactly one of "
                    f"{listing(known)}. {NO_TIME} {NO_NEXT_STATE}"
                )
        self.title, self.function, self.wanted = title, function, wanted
        self.parents = [factor for factor in factors if factor.name in wanted]
        self.controls = [c for c in controls if self.joint_action or c.name in wanted]

    def numbers(self) -> np.ndarray:
        """The number that the rule returns for each input."""

        def enter(table: np.ndarray, place: tuple[int, ...], result: Any) -> None:
            check_type("It", result, SupportsFloat, "a number or a bool")
            table[place] = result

        return self._tabulate([], enter)

    def distributions(self, output: Variable, may_be_missing: bool = False) -> np.ndarray:
        """The distribution over `output` that the rule returns for each input."""

        def enter(table: np.ndarray, place: tuple[int, ...], result: Any) -> None:
            if result is None and may_be_missing:
                return
            if not is_pandas(result):
                check_type(
                    "It", result, Hashable | Mapping, "a label or a dictionary of probabilities"
                )
            for label, chance in chances_of(result).items():
                if output.labels and isinstance(label, bool | np.bool_):
                    raise TypeError(f"{label} is not one of the labels {listing(output.labels)}.")
                table[(output.index_of_label(label), *place)] += chance

        return self._tabulate([output.size], enter)

    def _tabulate(self, leading: list[int], enter: Callable[..., None]) -> np.ndarray:
        inputs = [*self.parents, *self.controls]
        sizes = [variable.size for variable in inputs]
        check_memory(
            f"The table of {self.title}",
            8 * math.prod(leading + sizes),
            "Use efevi.from_functions.",
        )
        table = np.zeros(leading + sizes)
        for number, place in enumerate(itertools.product(*map(range, sizes))):
            pairs = zip(inputs, place, strict=True)
            given = {v.name: v.label(index) for v, index in pairs if v.name in self.wanted}
            if self.joint_action:
                given["action"] = self.joint_action.label(number % self.joint_action.size)
            result = self.function(**given)
            try:
                enter(table, place, result)
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"The rule {self.title} gave {result!r} at {given}. {error}"
                ) from None
        return table
