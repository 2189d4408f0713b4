"""Turns what a step did into the plain data of `ortlab._step`."""
