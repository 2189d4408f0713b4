"""Renderers of the data model. They import no torch, ORT or IPython."""
