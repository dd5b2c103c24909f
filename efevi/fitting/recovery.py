"""Simulate a planned experiment and fit it again, to learn what it could show."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from efevi.agents.environment import Environment
from efevi.agents.trial import read_steps
from efevi.errors import check_option, whole_number
from efevi.fitting.estimation import fit, progress_bar
from efevi.fitting.priors import Normal, Priors
from efevi.fitting.result import UNINFORMED, Fit
from efevi.fitting.rivals import AgentModel, Rival, read_rivals, tasks_of
from efevi.fitting.simulation import Population, simulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECOVERED, IDENTIFIED = 0.8, 0.5
"""The least correlation between true and fitted values that earns each verdict."""
STRONG_EVIDENCE = np.log(20)


def recover(
    models: Rival | Mapping[str, Rival],
    environment: Environment | Sequence[Environment],
    *,
    participants: int = 40,
    trials: int,
    steps: int | None = None,
    studies: int = 10,
    population: Population | None = None,
    design: pd.DataFrame | None = None,
    seed: int = 0,
    starts: int = 3,
    progress: bool = True,
) -> "Recovery":
    """Simulate `studies` experiments from each model, and fit all of `models` to each.

    The other arguments are those of `simulate` and `fit`. Each model takes from `population` the
    parameters that it has. A `Likelihood` acts in the first agent's task, unless it has its own.
    """
    rivals, seed = read_rivals(models), whole_number("seed", seed, 0)
    whole_number("participants", participants, 3)
    parameters = [name for rival in rivals.values() for name in rival.priors]
    for name in population or ():
        check_option("A key of population", name, list(dict.fromkeys(parameters)))
    agents = [rival.agent_at(0) for rival in rivals.values() if isinstance(rival, AgentModel)]
    steps = read_steps(agents[0], steps) if agents else steps
    for name, task in tasks_of(rivals).items():
        if not isinstance(rival := rivals[name], AgentModel):
            rivals[name] = dataclasses.replace(rival, task=task)
    columns = [name for rival in rivals.values() for name in rival.columns]

    def simulated(place: int, name: str, study: int) -> tuple[int, pd.DataFrame]:
        own_seed = int(np.random.default_rng([seed, place, study]).integers(2**31))
        data = simulate(
            rivals[name],
            environment,
            participants=participants,
            trials=trials,
            steps=steps,
            population={n: v for n, v in (population or {}).items() if n in rivals[name].priors},
            design=design,
            seed=own_seed,
        )
        if design is not None:
            data = data.assign(
                **{c: design[c].to_numpy()[data["trial"]] for c in columns if c in design}
            )
        return own_seed, data

    def run(place: int, name: str, study: int) -> Study:
        own_seed, data = simulated(place, name, study)
        return Study(name, study, own_seed, data, fit(rivals, data, starts=starts, progress=False))

    numbers = range(1, whole_number("studies", studies) + 1)
    runs = [(*model, study) for model, study in itertools.product(enumerate(rivals), numbers)]
    return Recovery.of(itertools.starmap(run, progress_bar("Recovering", progress, runs)))


class Study(NamedTuple):
    """One simulated experiment, and its fit. `data` has a column ``true_NAME`` per parameter."""

    model: str
    number: int
    seed: int
    data: pd.DataFrame
    fit: Fit


@dataclasses.dataclass(frozen=True, eq=False)
class Recovery:
    """The result of `recover`.

    Attributes
    ----------
    estimates : DataFrame
        Every simulated participant's estimates under the generating model, beside the truth.
    studies : DataFrame
        Each study's generating model, its seed for `simulate`, the model picked, and the log Bayes
        factor of that model over the next.
    priors : dict
        Those of each generating model.
    """

    estimates: pd.DataFrame
    studies: pd.DataFrame
    priors: Mapping[str, Priors]

    @classmethod
    def of(cls, studies: Iterable[Study]) -> "Recovery":
        """Sum up studies that were simulated in any way, and keep little of each."""
        estimates, outcomes, priors = [], [], {}
        for study in studies:
            estimates.append(_beside_truth(study))
            outcomes.append(_outcome(study))
            priors[study.model] = study.fit.of(study.model).objective.rival.priors
        filled = [table for table in estimates if len(table)] or estimates
        return cls(pd.concat(filled, ignore_index=True), pd.DataFrame(outcomes), priors)

    @property
    def parameters(self) -> pd.DataFrame:
        """By model and parameter: r on the fitted and the natural scale, coverage and a verdict."""
        groups = self.estimates.groupby(["model", "parameter"], sort=False)
        rows = [(m, name, *_quality(self.priors[m][name], group)) for (m, name), group in groups]
        return pd.DataFrame(
            rows, columns=["model", "parameter", "r", "r_natural", "coverage", "verdict"]
        )

    @property
    def models(self) -> pd.DataFrame:
        """By generating model: the share of studies that pick each model, and the power.

        Power is the share that pick the generating one with a Bayes factor of at least 20.
        """
        studies, names = self.studies, self.studies["model"].unique()
        shares = {f"picked_{name}": studies["picked"] == name for name in names}
        power = (studies["picked"] == studies["model"]) & (studies["margin"] >= STRONG_EVIDENCE)
        table = pd.DataFrame(shares | {"power": power if len(names) > 1 else np.nan})
        return table.groupby(studies["model"], sort=False).mean().reset_index()

    @property
    def warnings(self) -> list[str]:
        """The parameters that the design cannot identify, or recovers poorly."""
        found = []
        phrases = {"not identified": "cannot identify", "weak": "only weakly identifies"}
        for (verdict, name), rows in self.parameters.groupby(["verdict", "parameter"]):
            if verdict in phrases:
                models = ", ".join(map(str, rows["model"]))
                found.append(f"This design {phrases[verdict]} {name} in {models}.")
        if failed := self.studies["not_converged"].sum():
            found.append(f"{failed} of the fits did not converge.")
        return found

    def plot(self) -> "Figure":
        """Each simulated participant's estimate against the truth, by model and parameter."""
        from efevi.fitting.pictures import plot_recovery

        return plot_recovery(self)


def _beside_truth(study: Study) -> pd.DataFrame:
    truth, estimates = study.data.groupby("participant").first(), study.fit.estimates
    own = estimates[estimates["model"] == study.model]
    places = zip(own["participant"], own["parameter"], strict=True)
    true = [truth.at[person, f"true_{name}"] for person, name in places]
    return own.assign(true=true, study=study.number)


def _outcome(study: Study) -> dict[str, Any]:
    behind = study.fit.comparison["log_bayes_factor"]
    return {
        "model": study.model,
        "study": study.number,
        "seed": study.seed,
        "picked": study.fit.best_model,
        "margin": -behind.iloc[1] if len(behind) > 1 else np.nan,
        "not_converged": int((~study.fit.evidence["converged"]).sum()),
    }


def _quality(prior: Normal, group: pd.DataFrame) -> tuple[float, float, float, str]:
    true, estimate = group["true"], group["estimate"]
    coverage = true.between(group["lower"], group["upper"]).mean()
    if true.nunique() == 1:
        return np.nan, np.nan, coverage, "not varied"
    r = _correlation(prior.to_scale(true), prior.to_scale(estimate))
    if r < IDENTIFIED or group["width_kept"].median() > UNINFORMED:
        verdict = "not identified"
    else:
        verdict = "recovered" if r >= RECOVERED else "weak"
    return r, _correlation(true, estimate), coverage, verdict


def _correlation(true: pd.Series, estimate: pd.Series) -> float:
    """Estimates that never left the prior's centre track nothing."""
    return true.corr(estimate) if estimate.nunique() > 1 else 0.0
