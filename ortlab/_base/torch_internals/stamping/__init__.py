"""Traces a repeated call once. Later calls that are alike get copies of its nodes and guards, in the same graph.

A call is copied only if it changed nothing outside itself, and its modules and arguments are alike in all that it
could have read. Any other call is traced as usual, and the calls within it get their own chance.
"""

from . import calls

__all__ = ["calls"]
