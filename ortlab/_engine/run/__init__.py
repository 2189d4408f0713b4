"""Runs a partitioned graph: ORT sessions behind autograd Functions, and PyTorch for the rest."""
