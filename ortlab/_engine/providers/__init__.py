"""The places where a graph can run, and the table from which one is chosen for each fragment.

An exported file and a rehearsal are providers too, but are in no table: an export and an estimate name them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from ortlab._base.errors import OrtlabError
from ortlab._ir.fragment import Fragment, Meta

from .base import Placement, Provider
from .cpu import CpuProvider, bfloat16
from .cuda import CudaProvider
from .cuda import is_capturing as is_capturing
from .cuda.session import IS_INSTALLED as HAS_CUDA
from .openvino import IS_INSTALLED as HAS_OPENVINO
from .openvino import OpenVinoProvider

# In order of preference. The last one for a device decides which operators join a region, and runs what the others
# refuse. The very last also stands in where there is no device yet, as for a model on the meta device.
PROVIDERS: list[Provider] = [*[CudaProvider()] * HAS_CUDA, *[OpenVinoProvider()] * HAS_OPENVINO, CpuProvider()]

OPTIONAL = "cuda", "openvino"  # which `ortlab runtime` installs
_NONE = Provider()  # for a device on which only PyTorch computes
ABSENT_GPU = torch.device("cuda")  # which an estimate may be for. A device that holds a tensor has an index.


def default() -> Provider:
    return PROVIDERS[-1]


def for_device(device: torch.device) -> Provider:
    return next((each for each in reversed(PROVIDERS) if each.device_type == device.type), _NONE)


def is_accelerator(device: torch.device) -> bool:
    return for_device(device) is _NONE or for_device(device).is_asynchronous


def check_name(name: object) -> None:
    """Raises unless the user can ask for this provider here."""
    names = list(dict.fromkeys([*sorted(each.name for each in PROVIDERS), *OPTIONAL]))
    if name is not None and name not in names:
        raise ValueError(f"provider must be {' or '.join(map(repr, names))}, or None for the best, not {name!r}")
    if problem := next((each.problem() for each in PROVIDERS if each.name == name), ""):
        raise OrtlabError(f"provider={name!r} cannot run here: {problem}")
    if not is_usable(name):
        raise OrtlabError(f"provider={name!r} is not installed; run `ortlab runtime {name}` in a terminal, and restart")


def is_usable(name: object) -> bool:
    return name is None or any(each.name == name and not each.problem() for each in PROVIDERS)


def names_for(weights: Iterable[torch.Tensor]) -> list[str]:
    """The installed providers that could run a model with these weights, the best first."""
    device = device_among(weights)
    return [each.name for each in PROVIDERS if each.device_type == device.type and not each.problem()]


def place(fragment: Fragment, chosen: str | None) -> Placement:
    """Where a fragment runs, given the name of the provider that the user chose, if any."""
    general = for_device(fragment.device)
    reason = "it was asked for" if chosen == general.name else "no other provider is installed"
    if any(each.name == chosen and each.device_type != general.device_type for each in PROVIDERS):
        reason = f"its tensors are on {general.device_name}"
    for each in PROVIDERS:
        if each.device_type == general.device_type and each is not general and chosen in (None, each.name):
            if not (objection := each.objection(fragment, is_chosen=bool(chosen))):
                return Placement(each, "it was asked for" if chosen else "it is the quickest that is installed")
            reason = objection
    return Placement(general, reason)


def instead_of(provider: Provider, fragment: Fragment, fault: str) -> Placement | None:
    """Where a fragment goes after it has failed its check on this provider; None for PyTorch."""
    general = for_device(fragment.device)
    is_optional = provider in PROVIDERS and provider is not general
    return Placement(general, f"on {provider.name}, {fault}") if is_optional else None


def recommend_for_handicap(provider: Provider) -> None:
    """Says what to install, if that would take over what a provider's handicap leaves to PyTorch."""
    if not (provider.is_asynchronous or is_usable("openvino")):
        bfloat16.tell_of_handicap()


def device_refusal(device: torch.device) -> str:
    """Why tensors on this device stay in PyTorch, or "" if a provider can read them."""
    if for_device(device) is not _NONE:
        return ""
    places = " or ".join(dict.fromkeys(each.device_name for each in PROVIDERS))
    return f"its tensors are on {device.type}, and ortlab runs ORT on {places}"


def naming_refusal(device: torch.device, chosen: str | None) -> str:
    """Why they stay there all the same, given the name of the provider that the user chose, or ""."""
    own = for_device(device)
    is_held_back = own.must_be_named and own.name != chosen
    return f"its tensors are on {device.type}, where ORT runs only with provider={own.name!r}" if is_held_back else ""


def computing_device(device: torch.device) -> torch.device:
    """The meta device computes nothing, so the default provider's stands in for it."""
    return default().device if device.type == "meta" else device


def device_among(tensors: Iterable[torch.Tensor | Meta]) -> torch.device:
    """The first of their devices that has a provider other than the default one, or else that one's."""
    others = (each.device for each in tensors if for_device(each.device) not in (_NONE, default()))
    return next(others, default().device)


def draw_mask(
    shape: Sequence[int],
    order: Sequence[int],
    p: float,
    device: torch.device,
    fused: torch.dtype | None = None,
    fast: bool = False,
) -> torch.Tensor:
    """The operator of a trace that draws a dropout mask, for a region to read. See `Provider.fuses_dropout`."""
    if fused:
        like = torch.empty_permuted(shape, list(order), dtype=fused, device=device)
        return torch.native_dropout(like, p, True)[1].view(torch.uint8)
    return for_device(device).draw_mask(shape, order, p, device, fast)


def release_memory() -> None:
    for provider in PROVIDERS:
        provider.release_memory()


@contextlib.contextmanager
def without_arenas() -> Iterator[None]:
    """Regions run in sessions that take their memory from the system, where it can be measured."""
    with contextlib.ExitStack() as stack:
        for provider in PROVIDERS:
            stack.callback(setattr, provider, "uses_arena", provider.uses_arena)
            provider.uses_arena = False
        yield
