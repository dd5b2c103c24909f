"""Every setting of the study, with its default, its meaning and the values that it may take."""

import dataclasses
from typing import Any

import numpy as np

import efevi
from lexmaze.limits import JAX_SEED, Range, check_product
from lexmaze.maze import VARIANTS, lexical_model

PAPER_STREAMS = 32
PAPER_WINDOW = 5
MAX_STREAM_TRIALS = 10_000_000
"""The limit on streams × trials, which keeps a study within 4 GB."""
_LARGE = 1_000_000
_SAMPLING = ("streams", "seed", "resamples", "variants")
"""The settings that leave the study's expected values as they are."""

_STEPS = Range(int, 1, 1000)
_CHANCE = Range(float, 0, 1)
_UNCERTAIN = Range(float, 0, 1, with_ends=False)
_AMOUNT = Range(float, 0, _LARGE)
_SCORE = Range(float, -_LARGE, _LARGE)


def _setting(default: Any, allowed: Range, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"allowed": allowed, "meaning": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a study, checked when they are made. The defaults are the paper's.

    Each is also an option of ``lexmaze reproduce``, whose ``--help`` says what they mean. The
    first of `variants` is the one that is decomposed and mapped.
    """

    streams: int = _setting(PAPER_STREAMS, Range(int, 2, 250_000), "simulated agents per condition")
    seed: int = _setting(2026, JAX_SEED, "the seed of all random numbers")
    trials: int = _setting(30, Range(int, 1, 100_000), "trials per stream")
    steps: int = _setting(7, _STEPS, "actions per trial")
    horizon: int = _setting(4, _STEPS, "steps that the agent plans ahead")
    gamma: float = _setting(4.0, _AMOUNT, "the precision of the posterior over policies")
    alpha: float = _setting(1.0, _AMOUNT, "the precision with which an action is drawn")
    correct: float = _setting(3.0, _SCORE, "the preference for correct feedback")
    incorrect: float = _setting(-4.0, _SCORE, "the preference for incorrect feedback")
    cost: float = _setting(0.05, _AMOUNT, "what each step at the hint costs")
    prior: float = _setting(0.5, _UNCERTAIN, "the probability that R1 is intended")
    informative_validity: float = _setting(0.95, _CHANCE, "how often an informative hint is right")
    control_validity: float = _setting(0.5, _CHANCE, "how often a control hint is right")
    initial_validity: float = _setting(0.6, _UNCERTAIN, "the validity that the agent first expects")
    initial_count: float = _setting(
        4.0, Range(float, 0.001, _LARGE), "how many hints per reading that expectation is worth"
    )
    silent_count: float = _setting(0.05, _AMOUNT, "the count for a hint that shows nothing")
    learning_rate: float = _setting(1.0, _AMOUNT, "what one hint adds to the counts")
    window: int | None = _setting(
        None,
        Range(int, 1, 100_000),
        f"trials in the early and late windows (default: {PAPER_WINDOW}, or half of fewer than "
        f"{2 * PAPER_WINDOW} trials)",
    )
    resamples: int = _setting(5000, Range(int, 1, 100_000), "bootstrap resamples")
    check_horizon: int = _setting(2, _STEPS, "the horizon in the deterministic check")
    check_gamma: float = _setting(1.0, _AMOUNT, "gamma in the deterministic check")
    check_correct: float = _setting(2.0, _SCORE, "correct feedback in the deterministic check")
    check_incorrect: float = _setting(-3.0, _SCORE, "incorrect feedback in the deterministic check")
    variants: tuple[str, ...] = VARIANTS

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata and not (value is None and field.default is None):
                self.__dict__[field.name] = field.metadata["allowed"].read(field.name, value)
        self.__dict__["variants"] = _read_variants(self.variants)
        if self.window_length > self.trials:
            raise ValueError(f"window is {self.window}, but there are only {self.trials} trials.")
        check_product(MAX_STREAM_TRIALS, streams=self.streams, trials=self.trials)

    @property
    def window_length(self) -> int:
        """`window`, or its default."""
        return self.window or min(PAPER_WINDOW, max(1, self.trials // 2))

    @property
    def validities(self) -> dict[str, float]:
        """The hint's true validity in each condition."""
        return {"informative": self.informative_validity, "control": self.control_validity}

    def departures(self) -> dict[str, Any]:
        """The settings that make this a different study from the paper's."""
        ours = dataclasses.asdict(self) | {"window": self.window_length}
        papers = dataclasses.asdict(Settings()) | {"window": PAPER_WINDOW}
        return {k: value for k, value in ours.items() if k not in _SAMPLING and value != papers[k]}

    def counts(self, validity: float | None = None) -> np.ndarray:
        """Counts over (hint shown, intended reading) that expect `validity`, or the initial one."""
        validity = self.initial_validity if validity is None else validity
        right, wrong = self.initial_count * validity, self.initial_count * (1 - validity)
        return np.array([[self.silent_count] * 2, [right, wrong], [wrong, right]])

    def model(self, variant: str) -> efevi.Model:
        """The agent's model before it has learned anything."""
        return lexical_model(
            counts=self.counts(),
            correct=self.correct,
            incorrect=self.incorrect,
            cost=self.cost,
            prior=self.prior,
            variant=variant,
        )


def _read_variants(given: Any) -> tuple[str, ...]:
    variants = (given,) if isinstance(given, str) else tuple(given)
    if not variants or len(set(variants) & set(VARIANTS)) < len(variants):
        raise ValueError(
            f"variants must be one or more of {', '.join(VARIANTS)}, each once, not {given!r}."
        )
    return variants
