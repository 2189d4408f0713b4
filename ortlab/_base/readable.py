"""Tells the tensors whose memory ORT and NumPy can read."""

import torch

_PLAIN = torch.Tensor, torch.nn.Parameter


def is_readable(tensor: torch.Tensor) -> bool:
    """ORT would crash on a tensor without memory, such as a fake, zero, freed or vmapped one."""
    try:
        return type(tensor) in _PLAIN and tensor.data_ptr() != 0
    except RuntimeError:
        return False
