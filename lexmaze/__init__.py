"""The lexical T-maze: when does a reader ask for context before committing to a reading?"""

from lexmaze.maze import lexical_environment, lexical_model
from lexmaze.study.entry import Study, reproduce, run_study
from lexmaze.study.results import Results
from lexmaze.study.settings import Settings

__all__ = [
    "Results",
    "Settings",
    "Study",
    "lexical_environment",
    "lexical_model",
    "reproduce",
    "run_study",
]
