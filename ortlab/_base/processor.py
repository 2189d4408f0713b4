"""This machine's processor, as torch sees it. The doctor imports this too, where torch or ORT may not load."""

import os
from typing import NamedTuple

_BFLOAT16_INSTRUCTIONS = {"amx_bf16": "AMX", "avx512_bf16": "AVX512-BF16"}
_WITHOUT_BFLOAT16 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"}  # as oneDNN names them


class Processor(NamedTuple):
    """What ortlab needs to know of the processor."""

    name: str
    cores: int
    bfloat16: str  # the instructions with which PyTorch and OpenVINO multiply it, both through oneDNN; or ""

    @property
    def runs_openvino(self) -> bool:
        """Its plugin for ORT offers no device on another maker's processor. One without a name may be Intel's."""
        return self.name.startswith(("Intel", "x86"))


def processor() -> Processor:
    import torch

    found = torch.cpu.get_capabilities()
    is_held_back = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _WITHOUT_BFLOAT16
    usable = [words for flag, words in _BFLOAT16_INSTRUCTIONS.items() if found.get(flag) and not is_held_back]
    return Processor(found.get("cpu_name") or found["architecture"], found["num_logical_cores"], " and ".join(usable))
