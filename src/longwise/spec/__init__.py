"""The specification of a model, from a model file or from Python arguments."""

from longwise.spec.loading import load_model_spec, read_model
from longwise.spec.model import Model
from longwise.spec.schema import Enrolled, EventSpec, Outcome, Units

__all__ = ["Enrolled", "EventSpec", "Model", "Outcome", "Units", "load_model_spec", "read_model"]
