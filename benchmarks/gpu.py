"""Times fine-tuning jobs of a data-centre GPU's size beside eager PyTorch and torch.compile, in bfloat16.

    python -m benchmarks.gpu [--only CONTENDER] [JOB ...]

Each cell is the median speed-up over eager PyTorch with its quartiles, and then the peak of memory as a share of
eager's. Weights are random, so nothing is downloaded. Needs transformers and peft.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import ortlab
from benchmarks.jobs import IGNORED, Batch, padded
from ortlab._base.ort_internals import ort

TARGETS = {"classify": 1.3, "chat": 1.3, "causal_lm": 0.9, "image": 0.9, "small": 0.9}  # speed-ups on an H100
CONTENDERS: dict[str, Callable[[nn.Module], Any]] = {
    "ortlab": lambda model: ortlab.wrap(model, provider="cuda" if next(model.parameters()).is_cuda else None),
    "torch.compile": torch.compile,
}
WARM_STEPS, STEPS_A_TURN = 8, 3


def _job(name: str, shrink: int) -> tuple[nn.Module, Batch]:
    """`shrink` divides the depth, the batch and the length."""
    import peft
    import transformers as hub

    def less(size: int, least: int = 2) -> int:
        return max(size // shrink, least)

    bert = hub.BertConfig(num_hidden_layers=less(12, 1))
    match name:
        case "classify":
            batch = padded(less(128), less(256, 16)) | {"labels": torch.randint(2, (less(128),))}
            return hub.BertForSequenceClassification(bert), batch
        case "small":  # the GPU waits for Python
            tokens = torch.randint(30000, (less(8), less(128)))
            return hub.BertForSequenceClassification(bert), {"input_ids": tokens, "labels": tokens[:, 0] % 2}
        case "chat":  # LoRA on the shape of Llama 3.2 1B. The loss ignores the first third of each dialogue.
            config = hub.LlamaConfig(
                vocab_size=less(128256, 30000),
                hidden_size=less(2048, 64),
                intermediate_size=less(8192),
                num_hidden_layers=less(16),
                num_attention_heads=32,
                num_key_value_heads=8,
                tie_word_embeddings=True,
                use_cache=False,
            )
            adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            batch = padded(less(16), less(512, 16))
            lengths, places = batch["attention_mask"].sum(1, keepdim=True), torch.arange(less(512, 16))
            labels = batch["input_ids"].where((places >= lengths // 3) & (places < lengths), IGNORED)
            return peft.get_peft_model(hub.LlamaForCausalLM(config), adapter), batch | {"labels": labels}
        case "causal_lm":
            tokens = torch.randint(50000, (less(8), less(1024)))
            model = hub.GPT2LMHeadModel(hub.GPT2Config(n_layer=less(12, 1), use_cache=False))
            return model, {"input_ids": tokens, "labels": tokens}
        case "image":
            depths = [less(each, 1) for each in (3, 4, 6, 3)]
            images = torch.randn(less(64), 3, less(224, 32), less(224, 32), dtype=torch.bfloat16)
            model = hub.ResNetForImageClassification(hub.ResNetConfig(num_labels=1000, depths=depths))
            return model, {"pixel_values": images, "labels": torch.randint(1000, (len(images),))}
    raise ValueError(f"unknown job {name!r}; choose from {', '.join(TARGETS)}")


def build(name: str, device: str, shrink: int = 1) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = _job(name, shrink)
    return model.to(torch.bfloat16).train(), batch


def turn(model: nn.Module, batch: Batch, steps: int) -> tuple[float, int]:
    """The seconds of a step, and the most that it adds to the device's memory, which on the CPU is 0."""
    is_cuda = batch["labels"].is_cuda
    before = 0
    if is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    for _ in range(steps):
        model(**batch).loss.backward()
        model.zero_grad()
    if is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, torch.cuda.max_memory_allocated() - before if is_cuda else 0


def outside_pytorch() -> int:
    """Bytes of the GPU that PyTorch's allocator does not count, such as the cuBLAS handles of ORT's sessions."""
    if not torch.cuda.is_initialized():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure(name: str, options: argparse.Namespace) -> list[str]:
    plain, batch = build(name, options.device, options.shrink)
    turn(plain, batch, WARM_STEPS)
    cells = []
    for contender in options.only or CONTENDERS:
        before = outside_pytorch()
        model = CONTENDERS[contender](copy.deepcopy(plain))
        turn(model, batch, WARM_STEPS)
        turns = [(turn(plain, batch, STEPS_A_TURN), turn(model, batch, STEPS_A_TURN)) for _ in range(options.rounds)]
        low, median, high = statistics.quantiles([eager[0] / own[0] for eager, own in turns], n=4)
        (seconds, eager_peak), (_, peak) = turns[-1]
        share = f"{(peak + outside_pytorch() - before) / eager_peak:.2f}" if eager_peak else "not measured"
        cells += [f"{median:.2f} ({low:.2f}–{high:.2f})", share]
    return [name, f"{TARGETS[name]}", f"{seconds * 1e3:.4g}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(TARGETS))
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself, with --shrink 64")
    parser.add_argument("--shrink", type=int, default=1, help="divides depths, batches and lengths")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    device = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{device}, torch {torch.__version__}, ORT {ort.__version__}\n")
    header = ["job", "target", "eager, ms", *(each for name in options.only or CONTENDERS for each in (name, "memory"))]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name in options.jobs:
        print("|", " | ".join(measure(name, options)), "|", flush=True)


if __name__ == "__main__":
    main()
