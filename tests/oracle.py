"""Slow, plain NumPy answers on the full joint state. Nothing here is shared with efevi."""

import functools
import itertools

import numpy as np
from scipy.special import entr, softmax


def dense(table):
    if not hasattr(table, "indices"):
        return np.asarray(table, float)
    full = np.zeros(table.shape)
    for place in np.ndindex(table.indices.shape):
        full[(int(np.asarray(table.indices)[place]), *place[1:])] += np.asarray(table.probs)[place]
    return full


def average(probs, values):
    """E[values], in which an impossible −inf counts for nothing."""
    possible = probs > 0
    return float((probs[possible] * values[possible]).sum())


class Oracle:
    """A model written out over joint states."""

    def __init__(self, model):
        self.model, structure = model, model.structure
        self.sizes = [factor.size for factor in model.factors]
        self.states = np.array(list(np.ndindex(*self.sizes)))
        self.controls = list(np.ndindex(*[control.size for control in structure.controls]))
        self.sensors = [self._sensors(controls) for controls in self.controls]
        self.A = self.sensors[0]
        self.emissions = [
            functools.reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[-1]), sensors)
            for sensors in self.sensors
        ]
        self.C = [(m, dense(c)) for m, c in enumerate(model.C or ()) if c is not None]
        self.reward = np.zeros((len(self.states), len(self.controls)))
        if model.reward is not None:
            self.reward = self.spread(dense(model.reward), structure.reward_dependencies)
        self.B = [self._moves(controls) for controls in self.controls]
        self.D = functools.reduce(np.kron, [np.asarray(d, float) for d in model.D])
        self.goal = (
            None
            if model.goal is None
            else self.spread(dense(model.goal), structure.goal_dependencies)
        )
        self.allowed = np.ones((len(self.states), len(self.B)), bool)
        if model.action_mask is not None:
            self.allowed &= self.spread(np.asarray(model.action_mask), structure.mask_dependencies)
        prior = np.ones(len(self.B)) if model.action_prior is None else dense(model.action_prior)
        with np.errstate(divide="ignore"):
            self.log_prior = np.log(prior / prior.sum())

    def spread(self, table, factors, skip=0):
        """Replace a table's axes over `factors`, which follow `skip` others, by the joint state."""
        columns = [
            table[(slice(None),) * skip + tuple(state[list(factors)])] for state in self.states
        ]
        return np.stack(columns, skip)

    def _column(self, table, drivers, controls):
        """A table's columns under one value of each control."""
        shape = [self.model.structure.controls[c].size for c in drivers] or [1]
        return dense(table)[..., np.ravel_multi_index([controls[c] for c in drivers] or [0], shape)]

    def _sensors(self, controls):
        model = self.model
        about = zip(
            model.A, model.A_dependencies, model.structure.A_action_dependencies, strict=True
        )
        return [
            self.spread(self._column(a, drivers, controls) if drivers else dense(a), parents, 1)
            for a, parents, drivers in about
        ]

    def _moves(self, controls):
        structure, moves = self.model.structure, 1.0
        for f, table in enumerate(self.model.B):
            column = self._column(table, structure.B_action_dependencies[f], controls)
            moves = moves * self.spread(column, structure.B_dependencies[f], 1)[self.states[:, f]]
        return moves

    def marginals(self, joint):
        return [np.bincount(self.states[:, f], joint, size) for f, size in enumerate(self.sizes)]

    def filter(self, joint, observation, action=None):
        """The posterior and the evidence."""
        joint = joint if action is None else self.B[action] @ joint
        for table, outcome in zip(self.sensors[action or 0], observation, strict=True):
            if outcome is not None:
                joint = joint * (
                    np.asarray(outcome) @ table if np.ndim(outcome) else table[outcome]
                )
        return joint / joint.sum(), joint.sum()

    def utility(self, before, after, action, t):
        if not self.allowed[before > 0, action].all():
            return -np.inf
        sensors = self.sensors[action]
        preferences = [average(sensors[m] @ after, c[t] if c.ndim == 2 else c) for m, c in self.C]
        return sum(preferences) + average(before, self.reward[:, action])

    def score(self, policy, joint=None, epistemic=1.0, discount=1.0, extra=None):
        """−G of one sequence, in the outcome form."""
        joint, total = self.D if joint is None else joint, 0.0
        weights = np.broadcast_to(epistemic, len(self.A))
        for t, action in enumerate(policy):
            before, joint = joint, self.B[action] @ joint
            step = self.utility(before, joint, action, t)
            for weight, a in zip(weights, self.sensors[action], strict=True):
                step += weight * (entr(a @ joint).sum() - entr(a).sum(0) @ joint)
            if extra is not None:
                step += extra(before, joint, action, t)
            if self.goal is not None and t == len(policy) - 1:
                step += np.log(self.goal @ joint) if self.goal @ joint > 0 else -np.inf
            if step == -np.inf:
                return step
            total += discount**t * step
        return total

    def enumerate(self, horizon, gamma=1.0, **settings):
        return Enumeration(self, horizon, gamma, settings)

    def action_values(
        self,
        horizon,
        joint=None,
        epistemic=0.0,
        discount=1.0,
        softmax_gamma=None,
        t=0,
        prior_weight=0,
    ):
        """Expectimax over joint outcomes. `prior_weight` is 1/γ to count the prior's costs."""
        joint = self.D if joint is None else joint
        values = np.zeros(len(self.B))
        for action, moves in enumerate(self.B):
            after, emissions = moves @ joint, self.emissions[action]
            chances = emissions @ after
            value = (
                self.utility(joint, after, action, t)
                if self.log_prior[action] > -np.inf
                else -np.inf
            )
            value += (
                (self.log_prior[action] - self.log_prior.max()) * prior_weight
                if prior_weight
                else 0
            )
            value += epistemic * (entr(chances).sum() - entr(emissions).sum(0) @ after)
            if self.goal is not None and t == horizon - 1:
                value += self.goal @ after
            values[action] = value if value == -np.inf else discount**t * value
            for outcome in np.flatnonzero(chances) if t + 1 < horizon and value > -np.inf else ():
                posterior = emissions[outcome] * after / chances[outcome]
                later = self.action_values(
                    horizon, posterior, epistemic, discount, softmax_gamma, t + 1, prior_weight
                )
                if softmax_gamma is None or later.max() == -np.inf:
                    values[action] += chances[outcome] * later.max()
                else:
                    policy = posterior_of(later, softmax_gamma, self.log_prior)
                    values[action] += chances[outcome] * average(policy, later)
        return values


def posterior_of(scores, gamma, log_prior):
    logits = (
        np.where(scores > -np.inf, gamma * np.nan_to_num(scores, neginf=0), -np.inf) + log_prior
    )
    return softmax(logits) if logits.max() > -np.inf else np.zeros_like(logits)


class Enumeration:
    """Every action sequence, scored one by one."""

    def __init__(self, oracle, horizon, gamma, settings):
        count = len(oracle.B)
        self.policies = np.array(list(itertools.product(range(count), repeat=horizon)))
        self.scores = np.array([oracle.score(policy, **settings) for policy in self.policies])
        self.posterior = posterior_of(self.scores, gamma, oracle.log_prior[self.policies].sum(1))
        self.marginals = np.array(
            [np.bincount(step, self.posterior, count) for step in self.policies.T]
        )
        best = np.argmax(self.posterior >= self.posterior.max() * (1 - 1e-9))
        self.action_probs, self.policy, self.efe = (
            self.marginals[0],
            self.policies[best],
            -self.scores[best],
        )
        self.mean_efe = -average(self.posterior, self.scores)


def random_table(rng, shape, zeros=0.0):
    """Columns that sum to 1. At `zeros=1` they are one-hot."""
    table = rng.gamma(0.7, size=shape) + 1e-3
    table *= (rng.random(shape) >= zeros) | (table == table.max(0))
    return table / table.sum(0)


def random_tables(seed, deterministic=False, coupled=False, zeros=0.3, actions=3):
    """Keywords for a model with a controlled factor of 4 states and a drifting one of 2."""
    rng = np.random.default_rng(seed)
    parents = [[0, 1], [1, 0]] if coupled else [[0], [1]]
    sizes = (4, 2)
    return {
        "A": [random_table(rng, (3, 4, 2), zeros), random_table(rng, (2, 4), zeros)],
        "B": [
            random_table(
                rng, (4, *(sizes[p] for p in parents[0]), actions), 1 if deterministic else zeros
            ),
            random_table(rng, (2, *(sizes[p] for p in parents[1]), 1)),
        ],
        "C": [rng.normal(size=3), rng.normal(size=2)],
        "D": [random_table(rng, 4, 1 if deterministic else zeros), random_table(rng, 2)],
        "A_dependencies": [[0, 1], [0]],
        "B_dependencies": parents,
    }
