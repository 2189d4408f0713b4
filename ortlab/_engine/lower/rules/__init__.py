"""The rules, by family. Importing a module registers its rules."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    experts,
    factories,
    functions,
    indexing,
    layout,
    linear,
    losses,
    normalization,
    packing,
    pooling,
    reductions,
    resampling,
    scattering,
)
