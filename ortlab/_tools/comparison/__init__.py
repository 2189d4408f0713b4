"""`ortlab.compare`: `measure` runs the contenders, `records` holds what was found, and `show` presents it."""
