"""The lexical T-maze: when does a reader ask for context before committing to a reading?"""

from lexmaze.maze import lexical_environment, lexical_model

__all__ = ["lexical_environment", "lexical_model"]
