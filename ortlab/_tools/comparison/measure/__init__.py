"""Runs steps and measures them, leaving the model as it was."""
