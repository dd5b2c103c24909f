"""What every planner returns: messages that can answer questions, and a report on them."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Scalar

from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.pytree import PyTree


class Report(NamedTuple):
    """How an answer was found, and how far it can be trusted. `Plan` describes the fields."""

    method: ArrayLike
    exact: ArrayLike
    merged: ArrayLike = 0.0
    iterations: ArrayLike = 1
    residual: ArrayLike = 0.0
    converged: ArrayLike = True
    free_energy: Array | None = None
    """One per iteration. By default, that of the one sweep."""
    needs_search: Array | None = None
    """Whether the answer is void for want of the search that was left out. None if none was."""
    goal_chance: ArrayLike = 1.0
    fault: Array | None = None
    """A `Status` that voids the answer unless it is OK."""


class Solution:
    """A posterior over plans. Each answer costs nothing until it is asked for.

    `messages` holds every array that solving produced. A `Plan` keeps them, and `restore` turns
    them back into a solution, so that no later question solves the problem again.
    """

    def __init__(self, problem: Problem, messages: PyTree) -> None:
        self.problem, self.messages = problem, messages

    @classmethod
    def restore(cls, problem: Problem, messages: PyTree) -> Self:
        return cls(problem, messages)

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        """log Σ p(π) exp(−γ G(π)) for each first action, as a vector plus a constant."""
        raise NotImplementedError

    def first_merits(self) -> Array:
        """The merit (see `ties`) of the best plan for each first action: (entries, actions)."""
        raise NotImplementedError

    def sequence(self, first: Array) -> tuple[Array, Array]:
        """The best sequence that starts with an action, and its score."""
        raise NotImplementedError

    def summary_sequence(self, first: Array) -> tuple[Array, Array | None]:
        """`sequence`, with None for a score that is too costly to work out unasked."""
        return self.sequence(first)

    def posterior(self) -> tuple[Float[Array, " actions"], Scalar]:
        """log q(u₁) up to a constant, and the variational free energy −log Z that it attains."""
        messages, offset = self.first_messages(self.problem.gamma, self.problem.log_priors)
        return messages, -logs.logsumexp(messages) - offset

    def _log_partition(self, gamma: Array, log_priors: Array) -> Array:
        return logs.logsumexp(self.first_messages(gamma, log_priors)[0])

    def action_marginals(self) -> Float[Array, "steps actions"]:
        """q(u_t) = ∂ log Z / ∂ log p(u_t), for every step."""
        log_priors = self.problem.log_priors + jnp.zeros(self.problem.num_actions)
        return jax.grad(self._log_partition, 1)(self.problem.gamma, log_priors)

    def mean_efe(self) -> Scalar:
        """E_q[G] = −∂ log Z / ∂γ."""
        return -jax.grad(self._log_partition)(self.problem.gamma, self.problem.log_priors)

    def alternatives(self) -> tuple[Int[Array, "actions steps"], Float[Array, " actions"]]:
        """The best sequence that starts with each action, and its score, which is −inf if none."""
        policies, scores = jax.vmap(self.sequence)(self.problem.actions)
        return policies, jnp.where(self.first_merits()[0] > -jnp.inf, scores, -jnp.inf)

    def term_scores(self, policy: Int[Array, " steps"]) -> dict[str, Array]:
        """Each node's share of −G at each step, by name."""
        return self.problem.term_scores(policy)

    def contingent(self) -> PyTree:
        """The arrays of a `ContingentPlan`, if the planner is contingent."""
        raise NotImplementedError
