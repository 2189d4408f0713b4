"""Cuts a traced graph into regions for ORT and operators that stay in PyTorch."""
