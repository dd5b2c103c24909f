"""The iterative scheme, whose epistemic nodes read the posterior of the iteration before."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Scalar

from efevi.graph.joint_tables import StateScores, average
from efevi.graph.schedule import Term
from efevi.planners.methods import Method
from efevi.planners.solution import Report
from efevi.planners.vmp import broyden
from efevi.planners.vmp.chain import Chain
from efevi.planners.vmp.epistemic import Sweep, epistemic_scores, prior_scores
from efevi.probability import logs
from efevi.probability.joint import Block
from efevi.pytree import PyTree

FEWEST_PLAIN, MOST_PLAIN = 4, 32
"""The bounds on the undamped iterations that come before Broyden's method."""


class _Iterate(NamedTuple):
    sent: StateScores
    """The epistemic scores that the last sweep used."""
    due: StateScores
    """Those that the next sweep will use."""
    ahead: Float[Array, "steps states"]
    marginals: Float[Array, "steps actions"]
    first: Float[Array, " actions"]
    """log q(u₁), up to a constant."""
    free_energy: Scalar
    residual: Scalar
    number: Scalar


class _Secants(NamedTuple):
    """The state of Broyden's method."""

    last: _Iterate
    jacobian: broyden.Jacobian
    energies: Float[Array, " iterations"]


def iterate(
    chain: Chain,
    context: list[Block],
    epistemic: Sequence[Term],
    *,
    staggered: bool,
    iterations: int,
    tolerance: float,
    damping: float | None,
) -> tuple[Chain, Report]:
    """Alternate sweeps with new epistemic messages, from flat ones, until nothing changes.

    If F(x) are the scores that follow from a sweep with the scores x, each iteration sets
    x ← (1 − damping) F(x) + damping x. With a damping of None, it sets x ← F(x) for as long as that
    halves the residual max |F(x) − x|, and then changes to Broyden's method.
    """
    problem, may_search = chain.problem, chain.problem.options.may_search
    adaptive = damping is None and iterations > FEWEST_PLAIN
    improve = partial(_improve, chain, context, epistemic, staggered, damping or 0.0)

    def one_iteration(carry: tuple[_Iterate, Array], _: None) -> tuple[PyTree, Array]:
        old, goes_on = carry
        new = lax.cond(goes_on, improve, lambda same: same, old)
        goes_on &= new.residual > tolerance
        if adaptive:
            goes_on &= (new.number < FEWEST_PLAIN) | (new.residual < old.residual / 2)
        return (new, goes_on), new.free_energy

    shapes = jax.eval_shape(lambda: prior_scores(chain, context, epistemic))
    flat = jax.tree.map(lambda like: jnp.zeros(like.shape), shapes)
    marginals, zero = jnp.zeros((problem.horizon, problem.num_actions)), jnp.zeros(())
    start = _Iterate(
        flat, flat, flat.on_state, marginals, marginals[0], zero, zero + jnp.inf, jnp.int32(0)
    )
    length = min(iterations, MOST_PLAIN) if adaptive else iterations
    (last, _), energies = lax.scan(one_iteration, (start, jnp.array(True)), length=length)
    is_unfinished = (last.residual > tolerance) & (last.number < iterations)
    if adaptive and may_search:
        # Only a context lets the scores on states change after the first iteration.
        parts = len(flat) if context else 1
        problem.reserve(
            f"VMP's adaptive damping at horizon {problem.horizon:,}",
            4 * broyden.SECANTS * sum(part.size for part in jax.tree.leaves(flat[:parts])),
            "Lower the horizon, give VMP a fixed damping, or raise memory_limit.",
        )
        last, energies = lax.cond(
            is_unfinished,
            partial(_accelerate, improve, parts, tolerance),
            lambda *same: same,
            last,
            jnp.pad(energies, (0, iterations - length), mode="edge"),
        )
    report = Report(
        Method.STAGGERED_SWEEPS if staggered else Method.ITERATED_SWEEPS,
        exact=False,
        iterations=last.number,
        residual=last.residual,
        converged=last.residual <= tolerance,
        free_energy=energies,
        needs_search=is_unfinished if adaptive and not may_search else None,
    )
    return _plus(chain, last.sent).with_messages(marginals=last.marginals, first=last.first), report


def _plus(chain: Chain, extra: StateScores) -> Chain:
    return chain.with_messages(scores=chain.messages.scores.plus(extra))


def _improve(
    chain: Chain,
    context: list[Block],
    epistemic: Sequence[Term],
    staggered: bool,
    damping: float,
    old: _Iterate,
) -> _Iterate:
    """One iteration: sweep back and forth with the scores that are due, and work out new ones."""
    problem, chain = chain.problem, _plus(chain, old.due)
    gains = chain.gains(problem.gamma, problem.log_priors)
    if staggered:
        used, (ahead, offset) = old.ahead, _one_slice_back(chain, gains, old.ahead)
    else:
        _, ahead, offset = chain.backward(gains)
        used = ahead
    values = jax.vmap(chain.action_values)(used, gains)
    before = lax.scan(lambda q, gain: (chain.forward(q, gain), q), logs.log(chain.start), gains)[1]
    on_actions = jax.vmap(partial(average, sum_product=chain.sum_product))(
        jnp.exp(before)[..., None], values
    )
    fresh = epistemic_scores(chain, context, epistemic, Sweep(before, gains, used))
    shift = logs.peak(logs.logsumexp(values[0], -1))[0]
    return _Iterate(
        sent=old.due,
        due=jax.tree.map(lambda new, last: (1 - damping) * new + damping * last, fresh, old.due),
        ahead=ahead,
        marginals=logs.softmax(on_actions, 1) if chain.sum_product else _mean_policy(chain, values),
        first=on_actions[0],
        free_energy=-logs.logsumexp(on_actions[0]) - offset + shift,
        residual=_distance((fresh, ahead), (old.due, used)),
        number=old.number + 1,
    )


def _accelerate(
    improve: Callable[[_Iterate], _Iterate],
    parts: int,
    tolerance: float,
    start: _Iterate,
    energies: Float[Array, " iterations"],
) -> tuple[_Iterate, Float[Array, " iterations"]]:
    """Go on from `start` by Broyden's method, on the first `parts` arrays of the scores.

    The derivatives of Broyden's iterates need not converge when the iterates do, so the result gets
    the derivative of the fixed point.
    """
    unravel, numbers = ravel_pytree(start.due[:parts])[1], jnp.arange(len(energies))

    def vector(scores: StateScores) -> Array:
        return ravel_pytree(scores[:parts])[0]

    def sweep_with(x: Array, old: _Iterate) -> _Iterate:
        return improve(old._replace(due=StateScores(*unravel(x), *start.due[parts:])))

    def goes_on(state: _Secants) -> Array:
        return (state.last.residual > tolerance) & (state.last.number < len(energies))

    def one_iteration(state: _Secants) -> _Secants:
        old, jacobian, history = state
        x, fresh = vector(old.sent), vector(old.due)
        new = sweep_with(x + broyden.next_step(jacobian, x, fresh), old)
        jacobian = broyden.with_secant(jacobian, vector(new.sent) - x, vector(new.due) - fresh)
        history = jnp.where(numbers < old.number, history, new.free_energy)
        return lax.stop_gradient(_Secants(new, jacobian, history))

    def answer(of: _Iterate, scores: StateScores) -> tuple[Array, ...]:
        return vector(scores), of.marginals, logs.finite(of.first), of.free_energy

    def change(guess: tuple[Array, ...]) -> tuple[Array, ...]:
        new = sweep_with(guess[0], start)
        return jax.tree.map(jnp.subtract, answer(new, new.due), guess)

    first = lax.stop_gradient(
        _Secants(start, broyden.no_jacobian(len(vector(start.due))), energies)
    )
    last, _, history = lax.stop_gradient(lax.while_loop(goes_on, one_iteration, first))
    x, marginals, finite_first, energy = lax.custom_root(
        change, answer(last, last.sent), lambda _, found: found, broyden.solve_linear
    )
    last = last._replace(
        sent=StateScores(*unravel(x), *start.due[parts:]),
        marginals=marginals,
        first=jnp.where(last.first > -jnp.inf, finite_first, -jnp.inf),
    )
    return last, jnp.where(numbers < last.number - 1, history, energy)


def _one_slice_back(
    chain: Chain, gains: StateScores, stale: Float[Array, "steps states"]
) -> tuple[Float[Array, "steps states"], Scalar]:
    """Recompute every backward message from its neighbour's old value, all at once."""
    messages = logs.logsumexp(jax.vmap(chain.action_values)(stale, gains), -1)
    shifts = logs.peak(messages, 1)
    return jnp.concatenate([(messages - shifts)[1:], stale[-1:]]), shifts.sum()


def _mean_policy(
    chain: Chain, values: Float[Array, "steps states actions"]
) -> Float[Array, "steps actions"]:
    """q(u_t) when chance is averaged over, so that states keep their predicted probabilities."""

    def one_step(before: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        t, value = step
        blind = logs.softmax(logs.expect(jnp.exp(before)[:, None], value, 0))
        policy = jnp.where(t == 0, blind, logs.softmax(value, 1))
        after = chain.forward(before, StateScores(logs.log(policy), jnp.zeros_like(before)))
        return after, jnp.matmul(jnp.exp(before), policy, precision="highest")

    return lax.scan(one_step, logs.log(chain.start), (chain.problem.times, values))[1]


def _distance(new: PyTree, old: PyTree) -> Scalar:
    """The largest difference between any two entries. Two of −inf do not differ."""
    pairs = zip(*map(jax.tree.leaves, lax.stop_gradient((new, old))), strict=True)
    return jnp.max(jnp.stack([jnp.max(jnp.where(a == b, 0, jnp.abs(a - b))) for a, b in pairs]))
