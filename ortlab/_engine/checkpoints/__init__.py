"""Recompute for a model that stays in PyTorch: a spec is carried out by PyTorch's own checkpointing."""
