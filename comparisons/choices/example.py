"""Fit an agent to people who may pay to learn the odds of a gamble (Zhang et al., eLife)."""

import numpy as np
import pandas as pd

import efevi
from efevi.fitting import AgentModel, LogNormal

# Places: start, stayed, asked, safe, gamble. Contexts: high, low. Actions: no, yes.
B = [np.eye(5)[:, [[1, 2]] + [[3, 4]] * 4], np.eye(2)[..., None]]
CUE = np.eye(3)[:, [[0, 0], [0, 0], [1, 2], [0, 0], [0, 0]]]  # None, high or low.
KNOWN, GAMBLE = np.zeros((2, 6, 5, 2))  # The counts of no payoff, and of 0, 3, 6, 9 and 12 points.
KNOWN[0, :3], KNOWN[3, 3], GAMBLE[1:, 4] = 100, 100, 1
NAMES = {"states": {"place": None, "context": None}, "outcomes": {"cue": None, "pay": None}}
FIRST, SECOND = {"action": "ask", "scored": "NoAsk"}, {"cue": "Context", "action": "Resp_2"}
STEPS = [FIRST, SECOND, {"pay": "pay"}]
PRIORS = {name: LogNormal(1, 1.5) for name in ("count", "rate", "epistemic", "novelty")}
PRIORS["worth"] = LogNormal(0.5, 1.5)


def agent(worth, count, rate=1.0, **weights):
    pA, C = KNOWN + count * GAMBLE, [worth * np.r_[0, -1, -1], worth * np.r_[0, 0:13:3]]
    A, D = [CUE, pA / pA.sum(0)], [np.eye(5)[0], None]
    model = efevi.Model(A, B, C, D, pA=[None, pA], **NAMES)
    return efevi.Agent(model, 2, steps=2, learning=efevi.Learning(rate, when="trial"), **weights)


def read(folder):
    files = {path.stem: pd.read_csv(path) for path in sorted(folder.glob("uncertainty_*.csv"))}
    data = pd.concat(files, names=["participant", "trial"]).reset_index()
    return data.assign(ask=data.Resp_1.map({"right": 1, "left": 0, " ": 0}), pay=data.Apple / 3 + 1)


def fit(folder):
    return efevi.fit(AgentModel(agent, PRIORS), read(folder), steps=STEPS)
