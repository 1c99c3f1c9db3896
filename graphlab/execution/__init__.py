"""Running a model op by op: to the end, in steps, or with a timer."""

from graphlab.execution.loading import load, prepare_model_and_feeds
from graphlab.execution.profiler import Profile, profile
from graphlab.execution.running import run
from graphlab.execution.stepper import Stepper, step

__all__ = ["Profile", "Stepper", "load", "prepare_model_and_feeds", "profile", "run", "step"]
