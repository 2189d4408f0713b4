"""Notebooks and pages that others can read without a kernel."""
