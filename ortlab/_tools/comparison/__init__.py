"""`ortlab.compare`: `measure` runs the contenders, `findings` holds what was found, and `summary` presents it."""
