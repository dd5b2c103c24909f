"""Try inputs past each stated limit, with too little memory to attempt any of them.

Run as a script, it prints each error by name, as JSON.
"""

import json
import resource

import numpy as np

import efevi

CAP = 3 * 2**30
HUGE = 10**9


def chains(count, states=4, actions=1, outcomes=2):
    """Independent factors that share one control, each with a sensor of its own."""
    return efevi.Model(
        [np.full((outcomes, states), 1 / outcomes)] * count,
        [np.full((states, states, actions), 1 / states)] * count,
        A_dependencies=[[f] for f in range(count)],
        B_action_dependencies=[[0]] * count,
    )


def cases():
    small, many = chains(1, actions=3), chains(20, actions=3)
    agent, world = efevi.Agent(small, 2), efevi.Simulator(small)
    learner = efevi.Agent(small.replace(pB=small.B), 2, learning=efevi.Learning())
    labels = [str(n) for n in range(50_000)]

    def plan(model, horizon, planner=None):
        return lambda: efevi.plan(model, horizon=horizon, planner=planner).action

    def keep_nothing(model, trajectory):
        return {}

    def rules(**transitions):
        return lambda: efevi.from_rules(
            states={"x": labels},
            outcomes={"y": ["seen"]},
            actions=["wait"],
            transitions=transitions,
            observations={"y": lambda: "seen"},
        )

    return {
        "dense table": lambda: efevi.Model(
            [np.ones((1, 10**5))], [np.broadcast_to(1e-5, (10**5, 10**5, 1))]
        ),
        "sparse table": lambda: efevi.Model(
            [efevi.Sparse.deterministic(np.broadcast_to(0, (10 * HUGE,)), 1)], small.B
        ),
        "sparse outcomes": lambda: efevi.plan(
            efevi.Model([efevi.Sparse.deterministic([0, 1, 2, 3], 2 * HUGE)], small.B), horizon=2
        ),
        "to_dense": lambda: efevi.Sparse.deterministic(np.arange(10**5), 10**5).to_dense(),
        "rule": rules(x=lambda x: x),
        "no rule": rules(),
        "endless states": lambda: efevi.from_functions(
            0, ["on"], lambda x, u: x + 1, lambda x: 0, max_states=10_000
        ),
        "joint actions": lambda: efevi.Model(
            [np.ones((1, 2))], [np.full((2, 2, 64), 0.5)] * 6, A_dependencies=[[0]]
        ),
        "joint belief": lambda: efevi.update(many, None, None).joint(),
        "VMP horizon": plan(small, HUGE, efevi.VMP()),
        "VMP states": plan(many, 2, efevi.VMP()),
        "VMP iterations": plan(small, 2, efevi.VMP("state", iterations=2 * HUGE)),
        "OpenLoop horizon": plan(small, HUGE),
        "OpenLoop horizon past 32 bits": plan(small, 10**30),
        "OpenLoop with one action": plan(chains(1), HUGE, efevi.OpenLoop()),
        "OpenLoop width": plan(small, 100, efevi.OpenLoop(HUGE)),
        "OpenLoop tree": plan(small, 21, efevi.OpenLoop(HUGE)),
        "ClosedLoop horizon": plan(small, HUGE, efevi.ClosedLoop()),
        "ClosedLoop width": plan(small, 100, efevi.ClosedLoop(HUGE)),
        "ClosedLoop rounds": plan(small, 9, efevi.ClosedLoop(rounds=2 * HUGE)),
        "ClosedLoop states": plan(many, 2, efevi.ClosedLoop()),
        "ClosedLoop outcomes": plan(chains(4, 1, 2, outcomes=1000), 2, efevi.ClosedLoop()),
        "agents": lambda: efevi.rollout(agent, world, agents=HUGE),
        "learners": lambda: efevi.rollout(learner, world, agents=HUGE, record=keep_nothing),
        "trials": lambda: efevi.rollout(agent, world, trials=HUGE),
        "steps": lambda: efevi.rollout(agent, world, steps=HUGE),
        "steps past 32 bits": lambda: efevi.rollout(agent, world, steps=10 * HUGE),
        "unrecorded steps": lambda: efevi.rollout(learner, world, steps=HUGE, record=keep_nothing),
    }


def outcome(case):
    try:
        case()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    print(json.dumps({name: outcome(case) for name, case in cases().items()}))
