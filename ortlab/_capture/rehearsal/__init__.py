"""Runs a step on fake tensors, under the recorder, for an estimate or a budget for the peak."""
