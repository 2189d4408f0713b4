"""Runs a step on fake tensors, and works out from that what it would hold in memory under any recompute choice."""
