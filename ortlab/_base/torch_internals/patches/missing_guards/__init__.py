"""Guards that Dynamo leaves out, since it assumes that code and classes never change. In a notebook they do."""

from . import containers, definitions
from .tensors import SHARED_MEMORY

__all__ = ["SHARED_MEMORY", "containers", "definitions"]
