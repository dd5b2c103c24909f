"""The backward pass: each node's message is a value and its slopes in the belief.

A merged belief c takes its value from its node b, corrected by the tangents there:

    V(c) = V(b) + g·(c − b) + min(h·(c − b), cap) + log(1 + k·(c − b)) − κ (1 − Σ √(c b))

g is the slope of the terms that are linear in the belief, h that of the others, and k that of the
log-probability of the goal. Entropy is concave, so its tangent is too high, and a sum over
sequences seeks out whatever is too high. The cap and the curvature κ hold that back.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from efevi.graph.nodes import Exploration, Goal, Step
from efevi.graph.schedule import Term
from efevi.planners.open_loop.columns import Columns, Nearest
from efevi.planners.open_loop.forward import Lattice
from efevi.planners.open_loop.guides import SOFTEST_GAMMA, hurried
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import PyTree

CURVATURE, CURVATURE_PER_GAMMA = 2.0, 0.1
"""κ for each step left and each unit of `epistemic`. Sum-product seeks out what is too high in
proportion to γ, so its κ grows with γ up to that of max-product."""
MEMORY = 10
"""In max-product, the most steps left that count for κ, since beliefs forget their differences."""
CAP = 0.6
"""In sum-product, the most nats that h may add. Max-product only guides a search, and has none."""
SMOOTHING = 0.03
"""Added to probabilities in the slope of an entropy, which is infinite at 0."""
LEAST_GOAL_RATIO, MOST_GOAL_RATIO = 1e-6, 3.0
"""The bounds on 1 + k·(c − b). A large ratio comes from a few sequences that b hardly takes."""
STEEPEST = 1e12


class Message(NamedTuple):
    """On the nodes of one step. Values are in units of −G, up to a constant.

    Each block's slopes are shifted so that slope·b = 0, which makes slope·(c − b) = slope·c.
    """

    beliefs: Float[Array, "*steps entries nodes"]
    values: Float[Array, "*steps nodes"]
    slopes: dict[str, Array]
    """By kind of term, shaped like `beliefs`. A kind that the problem lacks is left out."""


def uncapped(message: Message) -> Message:
    """A sum-product message in the form that max-product reads."""
    slopes = dict(message.slopes)
    if "capped" in slopes:
        slopes["plain"] = slopes.pop("capped") + slopes.get("plain", 0)
    return message._replace(slopes=slopes)


class _SmoothedExploration(Exploration):
    def log_message(self, belief: Array, step: Step) -> Array:
        return -jnp.log((belief if belief.ndim == 1 else logs.normalise(belief, 0)) + SMOOTHING)


def _smoothed(term: Term) -> Term:
    node = term.node
    if not isinstance(node, Exploration):
        return term
    return dataclasses.replace(
        term, node=_SmoothedExploration(reads=node.reads, weight=node.weight)
    )


class Sweep:
    """Sum-product at the problem's γ if `soft`, and otherwise max-product."""

    def __init__(self, columns: Columns, soft: bool) -> None:
        self.columns, self.problem, self.soft = columns, columns.problem, soft
        problem, terms = self.problem, self.problem.schedule.terms
        self.gamma = jnp.maximum(problem.gamma, SOFTEST_GAMMA)
        self.by_kind = {
            kind: problem.with_schedule(
                terms=tuple(_smoothed(term) for term in terms if self._kind(term) == kind)
            )
            for kind in dict.fromkeys(map(self._kind, terms))
        }
        weights = [term.node.weight for term in terms if isinstance(term.node, Exploration)]
        discounts = problem.discounted(problem.times, jnp.ones(problem.horizon))
        steps_after = discounts.sum() - jnp.cumsum(discounts)
        self.curvature = jnp.max(jnp.array([0, *weights], float)) * (
            jnp.minimum(CURVATURE_PER_GAMMA * problem.gamma, CURVATURE) * steps_after
            if soft
            else CURVATURE * jnp.minimum(steps_after, MEMORY)
        )

    def _kind(self, term: Term) -> str:
        """Which slope a term goes into. Without a cap, g and h can travel as one."""
        if isinstance(term.node, Goal):
            return "goal"
        return "capped" if self.soft and not term.node.fixed else "plain"

    def value_at(self, message: Message, beliefs: Array, t: Array) -> tuple[Array, Array]:
        """V(c) for any beliefs that step `t` reaches, and what the curvature took off it.

        Each takes its value from the nearest node that has a way on.
        """
        nearest = self.columns.nearest(beliefs, message.beliefs, message.values > -jnp.inf)
        correction = self._extrapolate(message, beliefs, nearest, t)[0]
        caution = pick(self.curvature, t) * nearest.distance
        return pick(message.values, nearest.node) + correction, caution

    def run(
        self, lattice: Lattice, report: Callable[[Message, Array], PyTree]
    ) -> tuple[Array, PyTree]:
        """Sweep from the last step to the first.

        Returns
        -------
        corrections : array, shape (steps, actions, nodes)
            V(c) − V(b) on each merged arc, and 0 on the others.
        reports
            For each step, ``report(message, log_weights)`` on the nodes that it reaches.
        """

        def one_step(later: tuple[Message, Array], t: Array, layer: Lattice) -> PyTree:
            message, corrections = self._back_up(later[0], t, layer)
            return (message, layer.nodes.log_weights), (corrections, report(*later))

        beliefs, log_weights, _ = jax.tree.map(lambda part: part[-1], lattice.nodes)
        flat = {kind: jnp.zeros_like(beliefs) for kind in self.by_kind}
        last = (Message(beliefs, jnp.zeros_like(log_weights), flat), log_weights)
        return self.problem.scan(one_step, last, lattice, reverse=True)

    def _extrapolate(
        self, message: Message, beliefs: Array, nearest: Nearest, t: Array
    ) -> tuple[Array, dict[str, Array]]:
        """V(c) − V(b) for each belief c and its node b, and the slopes at c."""
        columns = self.columns
        slopes = {kind: pick(slope, nearest.node, 1) for kind, slope in message.slopes.items()}
        correction = -pick(self.curvature, t) * nearest.distance
        if "plain" in slopes:
            correction += logs.add_rows(slopes["plain"] * beliefs)
        if "capped" in slopes:
            gain = logs.add_rows(slopes["capped"] * beliefs)
            correction += jnp.minimum(gain, CAP / self.gamma)
        if "goal" in slopes:
            ratios = jnp.maximum(1 + columns.block_sums(slopes["goal"] * beliefs), LEAST_GOAL_RATIO)
            correction += self.problem.goal_weight * jnp.log(
                jnp.minimum(ratios, MOST_GOAL_RATIO)
            ).sum(0)
            slopes["goal"] = (1 + slopes["goal"]) / columns.to_rows(ratios)
        return correction, slopes

    def _back_up(self, ahead: Message, t: Array, layer: Lattice) -> tuple[Message, Array]:
        """The message on the nodes that step `t` leaves, and the corrections on its arcs."""
        problem, columns, beliefs = self.problem, self.columns, layer.nodes.beliefs
        children = columns.expand(beliefs, t)
        nearest = Nearest(layer.arcs.links.reshape(-1), layer.distances.reshape(-1))
        corrections, slopes_ahead = self._extrapolate(ahead, children, nearest, t)
        corrections = jnp.where(layer.is_merged, corrections.reshape(layer.arcs.scores.shape), 0)
        values, policy = self._decide(layer, corrections + pick(ahead.values, layer.arcs.links), t)

        def slope(kind: str) -> Array:
            """The gradient of this step's terms and of the later ones, averaged over the policy."""

            def mean_score(parents: Array, children: Array) -> Array:
                scores = logs.finite(columns.score(self.by_kind[kind], parents, children, t))
                return jnp.sum(
                    policy * (scores if kind == "goal" else problem.discounted(t, scores))
                )

            direct, on_children = jax.grad(mean_score, (0, 1))(beliefs, children)
            on_children += policy.reshape(-1) * slopes_ahead[kind]
            total = direct + columns.pull_back(on_children, beliefs, t)
            total = jnp.clip(jnp.nan_to_num(total), -STEEPEST, STEEPEST)
            return total - columns.to_rows(columns.block_sums(total * beliefs))

        return Message(beliefs, values, {kind: slope(kind) for kind in self.by_kind}), corrections

    def _decide(self, layer: Lattice, later: Array, t: Array) -> tuple[Array, Array]:
        """Each node's value, and its distribution over actions, shape (actions, nodes)."""
        problem, arcs = self.problem, layer.arcs
        if self.soft:
            gains = logs.scale(self.gamma, arcs.scores + later) + problem.log_priors[t, :, None]
            values = logs.scale(1 / self.gamma, logs.logsumexp(gains, 0))
            return values - logs.peak(values), logs.softmax(gains, 0)
        gains = hurried(problem, t, arcs.scores, arcs.goal_chances) + later
        gains += problem.prior_scores[t, :, None]
        values = gains.max(0)
        return values - logs.peak(values), logs.normalise(1.0 * (gains == values), 0)
