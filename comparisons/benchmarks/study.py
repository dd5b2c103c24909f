"""The lexical learning experiment: beside pymdp, and as the streams grow."""

from functools import partial

from comparisons.benchmarks.timing import Setup, Timing, compare
from comparisons.study import pymdp_experiment
from lexmaze.study.learning import run_experiment
from lexmaze.study.settings import Settings

MORE_STREAMS = (320, 3200)


def _case(settings: Settings) -> str:
    return f"Learning experiment, 2 × {settings.streams:,} streams × {settings.trials} trials"


def _ours(settings: Settings) -> Setup:
    return lambda: partial(run_experiment, settings)


def measure() -> list[Timing]:
    """The paper's experiment in both libraries, then in efevi with 10 and 100 times the streams."""
    paper = Settings()
    note = "On both sides, the two conditions share one batched, compiled program."
    timings = [compare(_case(paper), _ours(paper), partial(pymdp_experiment, paper), note)]
    for streams in MORE_STREAMS:
        larger = Settings(streams=streams)
        timings.append(compare(_case(larger), _ours(larger), note="Not run in pymdp."))
    return timings
