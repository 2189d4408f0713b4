"""The files of an export: the ONNX model, its weights where they do not fit inside, and the tensors of a step."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx
import safetensors.numpy
import torch
from google.protobuf.message import DecodeError
from onnx import helper

import ortlab
from ortlab._base.files import Destination
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import ancestors
from ortlab._ir.inference import ONNX_TYPES
from ortlab._ir.serialize import to_model
from ortlab._tools.views.graph.regions import rename_values

from .builder import FileBuilder

FORMAT_KEY, FORMAT_VERSION = "ortlab.format", "2"
LOSS = "loss"
SEED_KEY = "seed"
GRAD_NORM = "grad_norm"
NEXT, GRADIENT = "next.", "grad."  # before the key of a tensor
MOST_BYTES_INSIDE = 2_000_000_000  # a protobuf holds less than 2 GiB, and the graph needs its share
_LEAST_BYTES_OUTSIDE = 1024  # shape inference must be able to read small tensors
_ALIGNMENT = 1 << 16  # at which every system can map a part of a file


def to_proto(g: FileBuilder, size_names: Bindings, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """The ONNX model of a finished graph, with the file's names. The stored tensors are declared, but empty."""
    names = {term.name: name for name, term in g.inputs.items()}
    made = g.graph.producers()
    outputs = []
    for name, term in g.outputs.items():
        if term.name in names or term.name not in made:  # a value has one name, and an output needs a node
            g.place = made[term.name].place if term.name in made else g.place
            term = term.apply("Identity")
        names[term.name] = name
        outputs.append(term.name)
    nodes = ancestors(g.graph.nodes, outputs)
    inputs = [term.name for name, term in g.inputs.items() if name not in g.stored]
    model = to_model(replace(g.graph, nodes=nodes, inputs=inputs, outputs=outputs), size_names)
    sources = list(g.sources)
    counts = Counter[str]()
    for proto, node in zip(model.graph.node, nodes, strict=True):
        module, proto.doc_string = sources[node.place.call]
        phase = "recompute" if node.place.recomputed else "backward" if node.place.backward else ""
        # ORT's errors quote the name of the node that failed, so a check is named after its message.
        name = g.messages.get(node.name) or "/".join(filter(None, (module, phase, node.name)))
        counts[name] += 1
        proto.name = name if counts[name] == 1 else f"{name} ({counts[name]})"
    rename_values(model.graph, lambda name: names.get(name, f"/{name}"))  # no argument or key begins with a slash
    read = {names.get(name) for node in nodes for name in node.inputs}
    for name, tensor in g.stored.items():
        if name in read:
            model.graph.initializer.add(name=name, data_type=ONNX_TYPES[tensor.dtype], dims=tensor.shape)
    model.producer_version = ortlab.__version__
    helper.set_model_props(model, {FORMAT_KEY: FORMAT_VERSION, **metadata})
    return model


def write_model(outline: onnx.ModelProto, tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Saves a copy of `outline` with its stored tensors filled in. Past 2 GB they go to NAME.onnx.data."""
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    stored = [(proto, tensors[proto.name]) for proto in model.graph.initializer if proto.name in tensors]
    is_large = sum(tensor.nbytes for _, tensor in stored) > MOST_BYTES_INSIDE
    outside = path.with_name(f"{path.name}.data")
    with outside.open("wb") if is_large else contextlib.nullcontext() as file:
        for proto, tensor in stored:
            data = tensor.detach().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy()
            if file is None or tensor.nbytes < _LEAST_BYTES_OUTSIDE:
                proto.raw_data = data.tobytes()
                continue
            alignment = _ALIGNMENT if tensor.nbytes > _ALIGNMENT else 64
            file.write(bytes(-file.tell() % alignment))
            for key, value in ("location", outside.name), ("offset", file.tell()), ("length", tensor.nbytes):
                proto.external_data.add(key=key, value=str(value))
            proto.data_location = onnx.TensorProto.EXTERNAL
            file.write(data.data)
    path.write_bytes(model.SerializeToString())


def write_state(state: Mapping[str, torch.Tensor], path: Path) -> None:
    """Saves the tensors of a step. It goes through NumPy, since the functions for PyTorch refuse tied weights."""
    arrays = {key: tensor.detach().contiguous().numpy() for key, tensor in state.items()}
    try:
        safetensors.numpy.save_file(arrays, path, {"format": "pt", FORMAT_KEY: FORMAT_VERSION})
    except safetensors.SafetensorError as error:
        if code := re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error)):  # such as a full disk
            number = int(code[1] or code[2])
            raise OSError(number, os.strerror(number)) from None
        raise


def destinations(path: str | os.PathLike[str], is_step: bool, nbytes: int, force: bool) -> list[Destination]:
    """The model's file, and the companions that the export writes or, as those of an earlier export, removes.

    Any other file of such a name is left alone, as are the pretrained weights beside an inference model.onnx.
    """
    earlier = functools.cache(_earlier_export)
    main = Destination(path, "export", lambda each: earlier(each) is not None, force=force, suffixes=[".onnx"])
    data = main.path.with_name(f"{main.path.name}.data")

    def is_own_data(_: Path) -> bool:
        return main.target.is_file() and data.name in (earlier(main.target) or ())

    companions = [
        (main.path.with_suffix(".safetensors"), _is_own_state, is_step),
        (data, is_own_data, (not is_step and nbytes > MOST_BYTES_INSIDE) or not os.path.lexists(data)),
    ]
    concerned = [(each, is_own) for each, is_own, may_be_written in companions if may_be_written or is_own(each)]
    return [main, *(Destination(each, "export", is_own, force=force) for each, is_own in concerned)]


def _earlier_export(path: Path) -> set[str] | None:
    """The files that hold the model's weights, or None if export did not write it.

    A tool that rewrites an export, such as a quantizer, keeps its metadata but signs as the producer.
    """
    with path.open("rb") as file:
        if b"ortlab" not in file.read(64):  # the producer comes first, so a large foreign file is not read
            return None
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return None
    if model.producer_name != "ortlab" or all(each.key != FORMAT_KEY for each in model.metadata_props):
        return None
    return {each.value for tensor in model.graph.initializer for each in tensor.external_data if each.key == "location"}


def _is_own_state(path: Path) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return FORMAT_KEY in (file.metadata() or {})
    return False
