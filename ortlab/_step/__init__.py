"""Plain data that describes a step. Everything shown reads this; it imports no torch, ORT or IPython."""
