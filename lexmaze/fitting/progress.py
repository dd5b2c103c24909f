"""The progress bar of every long step, which redraws seldom enough for a log file."""

from functools import partial

from tqdm import tqdm

progress_bar = partial(tqdm, mininterval=1.0, leave=False, unit="")
