"""An agent as pure functions of its state: filter, plan, choose, learn."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.agents.default import planner_for
from efevi.compilation import compiled, is_eager
from efevi.errors import Status, check_number, check_option, check_type, whole_number
from efevi.graph.nodes import Node
from efevi.inference.filtering import (
    Action,
    Filtered,
    as_belief,
    check_joint_states,
    check_possible,
    filter_step,
    filtered_blocks,
    prior_belief,
    tables_to_filter,
)
from efevi.inference.learning import Learning, learn_step, learn_trial
from efevi.model.belief import Belief, read_belief
from efevi.model.counts import first_counts
from efevi.model.events import (
    MISSING,
    Observation,
    read_action_if_any,
    read_observation,
    stack_actions,
    stack_observations,
)
from efevi.model.labels import by_name
from efevi.model.model import Model
from efevi.planners.blocks.finding import blocks_from
from efevi.planners.blocks.record import Blocks
from efevi.planners.hints import Hints
from efevi.planners.plan import (
    Settings,
    as_plan,
    is_posed_alike_after_filtering,
    names_variables,
    pose,
    read_names,
    read_nodes,
)
from efevi.planners.planner import Planner, check_planner, uses_blocks
from efevi.planners.problem import Inputs, Options
from efevi.planners.questions import Solved, summarise
from efevi.planners.result import Plan
from efevi.planners.ties import Ties, check_ties
from efevi.planners.weights import Weights, read_weights
from efevi.probability import logs
from efevi.probability.tables import Table
from efevi.pytree import Record, Result, anywhere_in_batch, is_traced, static

LATE = 0.5
"""An agent gives up a deadline of its own that leaves less than this share of its goal's chance."""
_NO_ACTION = np.int32(MISSING)

Event = tuple[Belief, Observation, Action]
"""What one step of the filter takes: the belief before, what was seen, and the action between."""


class AgentState(Record):
    """What an agent carries from step to step.

    Attributes
    ----------
    model : Model
        With whatever has been learned.
    belief : Belief
    action : int scalar
        The action last chosen, or −1 if there is none.
    time : int scalar
        How many actions the trial has taken.
    """

    model: Model
    belief: Belief
    action: Any
    time: Any

    @property
    def status(self) -> Any:
        """An `efevi.Status`, for compiled code: that of the first observation that was not OK."""
        return self.belief.status


class Choice(NamedTuple):
    """An action, the probabilities with which it was drawn, and the plan behind it."""

    action: Any
    probs: Array
    """Those of the plan, if the agent does not sample."""
    plan: Plan


class Agent(Record):
    """An agent's settings. Its methods are pure, and work under `jit` and `vmap`.

    Parameters
    ----------
    model : Model
    horizon, gamma, epistemic, discount, novelty, nodes, without, factorised, ties
        As for `plan`.
    planner : VMP, OpenLoop or ClosedLoop, optional
        By default `VMP` if the controlled factors move with certainty from a known start. Otherwise
        a `ClosedLoop` that puts the goal first, or `OpenLoop` if that would not fit in memory. The
        attribute then holds the one chosen.
    choose : "best" or "marginal"
        Choose a whole sequence and take its first action, or choose from q(u₁). These are pymdp's
        ``sampling_mode="full"`` and ``"marginal"``.
    sample : bool
        Draw the choice rather than take the most probable one.
    alpha : float
        Drawing raises the probabilities to this power.
    countdown : bool, optional
        True plans only to the end of a trial of `horizon` steps, and False lets the horizon recede.
        By default it recedes, unless the model has a goal. That agent counts down from `horizon`,
        and starts anew if the trial goes on. While the goal is out of reach in the steps left, or
        twice as likely with more, it looks a whole horizon ahead.
    learning : Learning, optional
    steps : int, optional
        The length of a trial, in place of `countdown`. Each plan then has `horizon` steps or
        those that are left, whichever is fewer.
    """

    model: Model
    horizon: int = static()
    gamma: Any = 1.0
    epistemic: Any = 1.0
    discount: Any = 1.0
    planner: Planner | None = static(default=None)
    novelty: Any = None
    nodes: tuple[Node, ...] = ()
    without: tuple[str, ...] = static(default=())
    factorised: bool = static(default=False)
    choose: Literal["best", "marginal"] = static(default="best")
    sample: bool = static(default=False)
    alpha: Any = 1.0
    countdown: bool | None = static(default=None)
    learning: Learning | None = None
    steps: int | None = static(default=None)
    ties: Ties = static(default="soonest")
    hints: Hints | None = static(default=None, repr=False)
    """What holds at every step of a rollout, found before tracing hides it."""
    blocks: Blocks | None = dataclasses.field(default=None, repr=False)
    """The same for the model's blocks."""
    has_default_planner: bool = static(default=False, repr=False)

    def __post_init__(self) -> None:
        check_type("model", self.model, Model, "an efevi.Model")
        check_type("learning", self.learning, Learning | None, "an efevi.Learning() or None")
        check_planner(self.planner)
        self.__dict__.update(
            horizon=whole_number("horizon", self.horizon),
            epistemic=by_name(self.epistemic),
            without=read_names(self.without),
            nodes=read_nodes(self.nodes),
        )
        self.weights()
        check_number("alpha", self.alpha, 0)
        check_option("choose", self.choose, ("best", "marginal"))
        check_ties(self.ties)
        if self.steps is not None:
            self.__dict__["steps"] = whole_number("steps", self.steps)
        if not self.factorised:
            check_joint_states(self.model)
        if self.learning is not None:
            if not self.learning.masks(self.model, "ABD"):
                raise ValueError("learning needs Dirichlet counts. Give the model pA, pB or pD.")
            self.learning.check_counts(self.model)
        if self.planner is None:
            chosen = planner_for(self.model, self.horizon)
            self.__dict__.update(planner=chosen, has_default_planner=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. A default planner is chosen anew for a new model."""
        if "planner" in changes:
            changes["has_default_planner"] = False
        elif self.has_default_planner and {"model", "horizon"} & changes.keys():
            is_hidden = is_traced(changes.get("model", self.model))
            changes["planner"] = self.planner if is_hidden else None
        return super().replace(**changes)

    @property
    def planner_to_ask(self) -> Planner | None:
        """None where `plan` would choose alike, as it also sees if the belief is certain."""
        is_open_loop = self.planner is not None and not self.planner.is_contingent
        return None if self.has_default_planner and is_open_loop else self.planner

    def weights(self) -> Weights:
        """The weights of the agent's objective, checked."""
        novelty = 0.0 if self.novelty is None else self.novelty
        return read_weights(self.model, self.gamma, self.discount, novelty, self.epistemic)

    @property
    def names_variables(self) -> bool:
        """Whether a setting refers to the model's factors or modalities by name."""
        by_name = isinstance(self.epistemic, Mapping) or bool(self.learning and self.learning.only)
        return by_name or names_variables(self.nodes, self.without)

    @property
    def trial_steps(self) -> int | None:
        """The length of a trial, if the agent has been told of one."""
        return self.steps or (self.horizon if self.countdown else None)

    @property
    def _renews_deadline(self) -> bool:
        return self.countdown is None and self.steps is None and self.model.goal is not None

    def last_step_planned(self, steps: int) -> int:
        """How far into a trial of `steps` actions the agent's plans reach, deadlines being met."""
        if self._renews_deadline:
            return math.ceil(steps / self.horizon) * self.horizon
        return min(self.horizon + steps - 1, self.trial_steps or self.horizon + steps)

    def reset(self, model: Model | None = None) -> AgentState:
        """The state at the start of a trial, with a model learned earlier if there is one."""
        model = model or self.model
        if self.learning is not None and model is not self.model:
            self.learning.check_counts(model)
        return AgentState(model, prior_belief(model), _NO_ACTION, np.int32(0))

    def step(
        self, state: AgentState, observation: Any, key: Array | None = None
    ) -> tuple[AgentState, Plan]:
        """Take in an observation and choose the next action, which the new state holds.

        If no plan exists, that action is −1. So it is in compiled code from an impossible or
        out-of-range observation until `reset`, and the state and its plans keep that `status`.
        `key` is needed only to sample.
        """
        event = _read_event(state, observation)
        if (both := self._in_one_call(state, event)) is None:
            return self.step_by(partial(self.decide, key=key), state, event[1])
        belief, made = both
        informed = AgentState(state.model, belief, _NO_ACTION, state.time)
        action = self._choice_from(made, informed, key).action
        return AgentState(self._learned(state.model, event), belief, action, state.time + 1), made

    def _in_one_call(self, state: AgentState, event: Event) -> tuple[Belief, Plan] | None:
        """The posterior and its plan, or None if the step needs the host between the two."""
        model, (before, seen, action) = state.model, event
        # A second plan would need code of its own, so both may as well use that.
        may_plan_twice = self._renews_deadline or self._sharpens
        if may_plan_twice or not is_eager() or type(self) is not Agent or before.fault is not None:
            return None
        if not is_posed_alike_after_filtering(model, before, self.planner_to_ask):
            return None
        moves = tables_to_filter(model, seen, action).B
        options, inputs = self._pose(state, before, self._steps_left(state))
        filtered, solved = _filter_and_solve(options, inputs, moves, seen, action)
        belief = as_belief(filtered, model, before)
        if belief.fault is not None:
            return None
        inputs = inputs._replace(log_belief=belief.log_blocks)
        return belief, as_plan(solved, options, inputs, model, belief, self.horizon)

    def observe(self, state: AgentState, observation: Any) -> AgentState:
        """Filter and learn, without choosing. A trial's last observation needs only this.

        A model without choices takes its one action, so that time passes between observations.
        """
        observed = self.step_by(lambda informed: (informed, None), state, observation)[0]
        return observed.replace(action=np.int32(0)) if state.model.num_actions == 1 else observed

    def step_by(
        self,
        decide: Callable[[AgentState], tuple[AgentState, Result]],
        state: AgentState,
        observation: Any,
    ) -> tuple[AgentState, Result]:
        """`step` with another function in place of `decide`. Every episode takes its steps here."""
        event, model = _read_event(state, observation), state.model
        filtered = filter_step(model, *event)
        belief = filtered.with_fault(event[0].fault)
        # As in pymdp, a plan does not yet use what its own observation has taught.
        chosen, result = decide(AgentState(model, belief, _NO_ACTION, state.time))
        check_possible(filtered, model, *event)
        return AgentState(self._learned(model, event), belief, chosen.action, chosen.time), result

    def _learned(self, model: Model, event: Event) -> Model:
        if self.learning is None or self.learning.when != "step":
            return model
        return learn_step(model, *event, self.learning, first_counts(self.model.history))

    def decide(self, state: AgentState, key: Array | None = None) -> tuple[AgentState, Plan]:
        """Plan from the present belief and choose an action."""
        action, _, made = self.choice(state, key)
        return AgentState(state.model, state.belief, action, state.time + 1), made

    def choice(self, state: AgentState, key: Array | None = None) -> Choice:
        """What `decide` chooses, and how."""
        return self._choice_from(self.plan(state), state, key)

    def _choice_from(self, made: Plan, state: AgentState, key: Array | None) -> Choice:
        if not self.sample:
            action, probs = made.action if self.choose == "best" else made.mode, made.action_probs
        elif key is None:
            raise ValueError("An agent that samples needs a key, such as jax.random.key(0).")
        else:
            action, probs = _draw(key, *self.to_draw_from(state, made))
        if is_traced(action):
            return Choice(jnp.where(made.status == 0, action, MISSING), probs, made)
        return Choice(np.int32(MISSING if made.status else np.asarray(action)), probs, made)

    def to_draw_from(self, state: AgentState, made: Plan) -> tuple[Array, Any]:
        """The log-probabilities that sampling uses, and the power to which it raises them."""
        if self.choose == "marginal":
            return made.log_action_probs, self.alpha
        is_unchanged = not is_traced(self.alpha) and self.alpha == 1
        return (made if is_unchanged else self._sharpened(state)).log_action_probs, 1.0

    def plan(self, state: AgentState) -> Plan:
        """The plan from a state. If none exists, its `status` says so."""
        if not self._renews_deadline:
            return self._plan(state, self._steps_left(state))

        steps_left = self.horizon - state.time % self.horizon
        made = self._plan(state, steps_left)
        chance = (made.status != Status.NO_PLAN) * made.goal_chance
        may_be_late = (chance < LATE) & (steps_left < self.horizon)

        def unless_late() -> Plan:
            anew = self._plan(state, self.horizon + 0 * steps_left)
            is_late = may_be_late & (chance <= LATE * anew.goal_chance)
            if not is_traced(is_late):
                return anew if is_late else made
            return jax.tree.map(partial(_either, is_late), anew, made)

        if not is_traced(may_be_late):
            return unless_late() if may_be_late else made
        return lax.cond(anywhere_in_batch(may_be_late), unless_late, lambda: made)

    def _steps_left(self, state: AgentState) -> Any:
        """The steps that the trial has left, or None if the agent knows of no end."""
        if (steps := self.trial_steps) is None:
            return None
        if not is_traced(state.time) and state.time >= steps:
            raise ValueError(f"The trial's {steps} steps are used up. Call reset().")
        return steps - state.time

    def _plan(self, state: AgentState, steps_left: Any) -> Plan:
        belief = read_belief(state.model, state.belief)
        posed = self._pose(state, belief, steps_left)
        return as_plan(summarise(*posed), *posed, state.model, belief, self.horizon)

    def _pose(self, state: AgentState, belief: Belief, steps_left: Any) -> tuple[Options, Inputs]:
        model = state.model
        settings = Settings(
            self.horizon,
            self.planner_to_ask,
            self.without,
            self.factorised,
            self.ties,
            hints=self.hints,
        )
        blocks = self.blocks
        if self.hints is None and uses_blocks(self.planner) and is_traced((model.A, model.B)):
            blocks = blocks_from(self.model, None)
        return pose(
            model, belief, self.weights(), self.nodes, settings, steps_left, state.time, blocks
        )

    @property
    def _sharpens(self) -> bool:
        """Whether a choice is drawn from another plan than the agent's own."""
        return self.sample and self.choose == "best" and (is_traced(self.alpha) or self.alpha != 1)

    def _sharpened(self, state: AgentState) -> Plan:
        """The plan whose posterior over sequences is this agent's to the power alpha."""
        model = state.model
        if model.action_prior is not None:
            prior = logs.softmax(logs.scale(self.alpha, logs.log(model.action_prior)))
            model = model.with_tables(action_prior=prior)
        sharper = copy.copy(self)  # `replace` would check the model again.
        sharper.__dict__["gamma"] = self.gamma * self.alpha
        return sharper.plan(state.replace(model=model))

    def finish(self, state: AgentState, observations: Any, actions: Any) -> Model:
        """The model after a trial, given all its observations and the actions between them."""
        if self.learning is None:
            return state.model
        model, seen = state.model, stack_observations(state.model.structure, observations)
        actions = stack_actions(model.structure, actions)
        if len(seen.indices) - len(actions) not in (0, 1):
            raise ValueError(
                f"{len(seen.indices)} observations need the {len(seen.indices) - 1} joint actions "
                f"between them, but actions has shape {actions.shape}."
            )
        if not is_traced((model, seen, actions)):
            _check_trial(model, seen, actions)
        return learn_trial(model, seen, actions, self.learning, first_counts(self.model.history))


def _read_event(state: AgentState, observation: Any) -> Event:
    check_type("state", state, AgentState, "the AgentState that reset or step returned")
    structure = state.model.structure
    seen = read_observation(structure, observation)
    # A missing action is passed as one, so that all steps share compiled code.
    return read_belief(state.model, state.belief), seen, read_action_if_any(structure, state.action)


@compiled(static=1, group=lambda options, inputs, *_: inputs.model.structure)
def _filter_and_solve(
    options: Options, inputs: Inputs, moves: tuple[Table, ...], seen: Observation, action: Action
) -> tuple[Filtered, Solved]:
    """Filter the belief of `inputs`, with B as the filter takes it, and plan from the posterior."""
    filtered = filtered_blocks(inputs.model.with_tables(B=moves), inputs.log_belief, seen, action)
    return filtered, summarise(options, inputs._replace(log_belief=filtered[0]))


def _either(flag: Array, first: Array, second: Array) -> Array:
    """What both plans share, such as the model, stays one array in a batch."""
    return first if first is second else jnp.where(flag, first, second)


def _check_trial(model: Model, seen: Observation, actions: Array) -> None:
    """Raise at an impossible observation, for which learning would skip the whole trial."""
    belief, before = prior_belief(model), [MISSING, *np.asarray(actions).tolist()]
    for t, action in enumerate(before[: len(seen.indices)]):
        event = (model, belief, jax.tree.map(itemgetter(t), seen), action)
        check_possible(belief := filter_step(*event), *event)


@compiled(group=lambda key, log_probs, alpha: log_probs.shape)
def _draw(key: Array, log_probs: Array, alpha: Any) -> tuple[Array, Array]:
    """An action, and the probabilities to the power `alpha` that it was drawn from."""
    probs = logs.softmax(logs.scale(alpha, log_probs))
    return logs.draw(probs, jax.random.uniform(key)), probs
