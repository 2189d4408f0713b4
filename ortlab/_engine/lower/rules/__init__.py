"""The rules, by family. Importing a module registers its rules."""

from . import (  # noqa: F401
    activations,
    attention,
    convolution,
    elementwise,
    indexing,
    layout,
    losses,
    matmul,
    normalization,
    reductions,
    resampling,
)
