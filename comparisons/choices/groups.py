"""Two simulated groups of 40 on a reversal task, whose known difference must be found."""

import time

import numpy as np
import pandas as pd
from jax import Array

import efevi
from efevi.fitting import AgentModel, LogitNormal, LogNormal, fit_group, simulate, summarise_group

PEOPLE, TRIALS = 40, 100
FORGETTING = {"control": 0.1, "patient": 0.2}


def bandit(left: float, right: float) -> efevi.Model:
    wins = np.array([[left, right]])
    return efevi.Model(
        [np.stack([1 - wins, wins])],
        [np.ones((1, 1, 2))],
        C=[[0, 1]],
        A_action_dependencies=[[0]],
    )


def learner(gamma: Array, forgetting: Array) -> efevi.Agent:
    learning = efevi.Learning(forgetting=forgetting, when="trial")
    counts = bandit(0.5, 0.5).replace(pA=[np.ones((2, 1, 2))])
    return efevi.Agent(counts, 1, gamma=gamma, epistemic=0, novelty=2, learning=learning)


def run(seed: int = 0) -> bool:
    """Whether the chains converge, and each interval covers the true difference."""
    model = AgentModel(learner, {"gamma": LogNormal(5, 1), "forgetting": LogitNormal(0.15, 1)})
    halves = [efevi.Simulator(bandit(*wins)) for wins in ((0.8, 0.2), (0.2, 0.8))]
    world, tables = [halves[2 * trial // TRIALS] for trial in range(TRIALS)], []
    for place, (group, median) in enumerate(FORGETTING.items()):
        people = {"gamma": LogNormal(6, 0.4), "forgetting": LogitNormal(median, 0.5)}
        table = simulate(
            model,
            world,
            participants=PEOPLE,
            trials=TRIALS,
            population=people,
            seed=2 * seed + place,
        )
        tables.append(table.assign(group=group, participant=table["participant"] + place * PEOPLE))

    start = time.perf_counter()
    result = efevi.fit(model, pd.concat(tables))
    posterior = fit_group(result, covariates="group", draws=1500, max_tree_depth=3, seed=seed)
    seconds, (table, warnings) = time.perf_counter() - start, summarise_group(posterior)
    control, patient = map(model.priors["forgetting"].to_scale, FORGETTING.values())
    effects = table[table["parameter"].str.contains("_effect")].assign(true=[patient - control, 0])
    print(effects.drop(columns="participant").round(3).to_string(index=False), *warnings, sep="\n")
    print(f"The largest of {len(table)} R-hats is {table['r_hat'].max():.4f}.")
    print(
        f"A draw took {float(posterior.sample_stats['n_steps'].mean()):.1f} gradients on average."
    )
    print(f"Fitted and sampled in {seconds:.0f} s, with compilation.")
    return not warnings and bool(effects["true"].between(effects["lower"], effects["upper"]).all())
