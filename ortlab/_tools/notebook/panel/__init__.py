"""The live panel: controls, the experiments that they start, and what those found."""
