"""The first action's values on a small closed-loop tree, which is scored whole.

A replay makes thousands of short plans and reads only their first actions. Without the search for
equal beliefs and the alpha vectors, each takes far less code and time, and has every derivative.
"""

import dataclasses
import math
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from efevi.errors import Status
from efevi.graph import edges, scoring
from efevi.model.model import Model
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.methods import Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import Table, as_dense
from efevi.pytree import is_traced

MOST_WORK = 2**20
"""Of a tree's last beliefs × actions × joint states × joint outcomes."""
DEEPEST = 6
BRANCH = "branch"


@dataclasses.dataclass(frozen=True)
class WholeTree(Planner):
    """`ClosedLoop`'s exact answer for the first action, given enough `branches` for any action."""

    branches: int
    backup: Literal["max", "softmax"]

    is_contingent = True
    wanted_hints = ("has_epistemic",)

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        root = joint.marginal(problem.belief, tuple(problem.schedule.transitions))
        beliefs, predictions, chances = [jax.tree.map(lambda x: x[None], root)], [], []
        for t in range(problem.horizon):
            predictions.append(_each_action(problem, partial(_predicted, problem), beliefs[t]))
            if t + 1 < problem.horizon:
                branch = jax.vmap(partial(self._branches, problem))
                found = jax.vmap(branch, (0, None))(predictions[t], problem.actions)
                chances.append(found[0])
                beliefs.append(jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), found[1]))

        # One call scores all the levels, so that the terms are compiled once.
        counts = [len(level.values) for level in beliefs]
        times = np.repeat(np.arange(problem.horizon, dtype=np.int32), counts)
        before, after = (
            jax.tree.map(lambda *x: jnp.concatenate(x), *levels)
            for levels in (beliefs, predictions)
        )
        score = jax.vmap(partial(_score, problem), (None, None, 0, 0))
        scores = jax.vmap(score, (0, 0, 0, None))(
            jnp.asarray(times), before, after, problem.actions
        )
        *earlier, values = jnp.split(scores, np.cumsum(counts)[:-1])

        is_whole = jnp.array(True)
        for t in reversed(range(problem.horizon - 1)):
            ahead = self._node_values(problem, t + 1, values).reshape(chances[t].shape)
            values = earlier[t] + logs.expect(chances[t], ahead, -1)
            total = chances[t].sum(-1)
            is_whole &= jnp.all((total == 0) | (total > 1 - 1e-4)) | (t + 1 >= problem.steps_left)
        fault = jnp.where(is_whole, Status.OK, Status.OUT_OF_RANGE)
        return FirstValues(problem, values[0]), Report(Method.CONTINGENT, True, fault=fault)

    def _branches(
        self, problem: Problem, predicted: Block, action: Scalar
    ) -> tuple[Float[Array, " branches"], Block]:
        """The chance of each possible outcome, and the posterior that it leads to."""
        tables = [table.given({edges.ACTION: action}) for table in problem.schedule.observations]
        shape = [table.table.shape[0] for table in tables]
        every = joint.predict(tables, [predicted], [table.output for table in tables])
        is_possible = every.values.reshape(-1) > 0
        places = jnp.where(is_possible, jnp.cumsum(is_possible) - 1, -1)
        is_chosen = (places == np.arange(self.branches)[:, None]).reshape(-1, *shape)

        both = predicted.values[None]
        for axis, table in enumerate(tables, 1):
            others = tuple(other for other in range(1, len(shape) + 1) if other != axis)
            outcomes = is_chosen.any(others).astype(both.dtype)
            likelihoods = jnp.tensordot(outcomes, as_dense(table.table), 1, precision="highest")
            both *= Block((BRANCH, *table.inputs), likelihoods).aligned((BRANCH, *predicted.axes))
        states = tuple(range(1, both.ndim))
        return both.sum(states), Block(predicted.axes, logs.normalise(both, states))

    def _node_values(
        self, problem: Problem, t: int, values: Float[Array, "nodes actions"]
    ) -> Float[Array, " nodes"]:
        if self.backup == "max":
            return jnp.max(values + problem.prior_scores[t], -1)
        policy = logs.softmax(logs.scale(problem.gamma, values) + problem.log_priors[t], -1)
        return jnp.where(policy.sum(-1) > 0, logs.expect(policy, values, -1), -jnp.inf)


class FirstValues(Solution):
    """Its messages are what each first action earns, less the prior's cost of the later ones.

    Those later actions are not kept.
    """

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        return logs.scale(gamma, self.messages) + log_priors[0], jnp.zeros(())

    def first_merits(self) -> Array:
        return (self.messages + self.problem.prior_scores[0])[None]

    def sequence(self, first: Array) -> tuple[Array, Array]:
        return jnp.where(self.problem.times == 0, first, -1), self.messages[first]


def _each_action(problem: Problem, function: partial[Block], beliefs: Block) -> Block:
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(beliefs, problem.actions)


def _predicted(problem: Problem, belief: Block, action: Scalar) -> Block:
    return problem.predict([belief], {edges.ACTION: action})[0]


def _score(problem: Problem, t: Scalar, before: Block, after: Block, action: Scalar) -> Scalar:
    blocks = [*scoring.as_previous([before]), after]
    local = scoring.LocalBelief(blocks, {edges.ACTION: action}, problem.schedule.sizes)
    return problem.discounted(t, scoring.score(problem.schedule.terms, local, problem.step(t)))


def whole_tree(planner: Planner | None, model: Model, horizon: int, steps: int) -> WholeTree | None:
    """What can stand in for a planner whose plans reach `steps` actions from the prior, if any."""
    if type(planner) is not ClosedLoop or model.goal is not None or horizon > DEEPEST:
        return None
    size = math.prod(variable.size for variable in (*model.factors, *model.modalities))
    if size * model.num_actions > MOST_WORK:
        return None
    branches = _most_outcomes(model, steps - 1)
    beliefs = (model.num_actions * branches) ** (horizon - 1)
    # Within its width the planner is exact too, so the two agree.
    fits = beliefs <= planner.width and beliefs * model.num_actions * size <= MOST_WORK
    return WholeTree(branches, planner.backup) if fits else None


def _most_outcomes(model: Model, steps: int) -> int:
    """A bound on the joint outcomes that can follow any of the first `steps` actions."""
    structure = model.structure

    def support(table: Table, parents: list[np.ndarray], column: int | None) -> np.ndarray:
        if is_traced(table):
            return np.ones(table.shape[0], bool)
        entries = np.asarray(as_dense(table)) > 0
        entries = entries if column is None else entries[..., column]
        for axis, states in enumerate(parents, 1):
            entries = entries.compress(states, axis)
        return np.count_nonzero(entries.reshape(len(entries), -1), 1) > 0

    most, possible = 1, [support(prior, [], None) for prior in model.D]
    for _ in range(steps):
        reached = []
        for moves, sensors in zip(
            structure.factor_actions, structure.modality_actions, strict=True
        ):
            after = [
                support(table, [possible[f] for f in parents], column)
                for table, parents, column in zip(model.B, model.B_dependencies, moves, strict=True)
            ]
            outcomes = [
                support(table, [after[f] for f in model.A_dependencies[m]], column).sum()
                for m, table in enumerate(model.A)
                for column in [sensors[m] if model.A_action_dependencies[m] else None]
            ]
            most = max(most, int(math.prod(outcomes)))
            reached.append(after)
        possible = [np.any(each, 0) for each in zip(*reached, strict=True)]
    return most
