"""Decides which values of forward are stashed for backward, and which are rebuilt there.

`spec` parses what the user asks for, and `policy` keeps it in force from step to step. A `solver` turns it into a
selection: `region_solver` for a model in ORT, and `checkpoint_solver` for one that stays in PyTorch. `stash` then cuts
a region's graph accordingly.
"""
