"""`ortlab publish`: a copy of a notebook that reads without a kernel, as a notebook or one offline HTML file."""

import atexit
import contextlib
import hashlib
import json
import math
import queue
import re
import time
import warnings
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from ortlab._base.errors import OrtlabError
from ortlab._base.files import Destination, starts_with

from .standalone import embed_images, freeze_widgets

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# nbconvert's own page has the same body, but none of our styles in its head.
_is_published_page = starts_with(
    r"\s*<!DOCTYPE html>(?:(?!<body).)*?\nmain \{ max-width: \d+px; margin: auto \}\n\.jp-RenderedSVG img"
)
_CHECKSUM = "ortlab_published_1"  # in the metadata of a published notebook


def publish(
    source: Path, path: Path | None = None, *, execute: bool = False, timeout: int | None = None, force: bool = False
) -> tuple[Path, list[str]]:
    """Returns the copy, by default the notebook's name as .html, and notes on what its reader will miss."""
    notebook = _read(source)
    path = path or source.with_name(f"{source.stem}.html")
    if path.exists() and path.samefile(source):
        raise OrtlabError(f"{path} is the notebook itself, which is never overwritten; choose another with -o")
    as_html = path.suffix.lower() == ".html"
    is_own = _is_published_page if as_html else _is_published_notebook
    destination = Destination(path, "`ortlab publish`", is_own, force=force, suffixes=(".html", ".ipynb"))
    if execute:
        _execute(notebook, source, timeout)

    notes = freeze_widgets(notebook, prefer_svg=as_html)
    embed_images(notebook, source.parent)
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    if code and all(cell.execution_count is None and not cell.outputs for cell in code):
        notes.append("the notebook has no outputs; add --execute to run it first")
    if timeout and not execute:
        notes.append("--timeout has no effect without --execute")
    if as_html:
        from .notebook_html import to_html

        text, problems = to_html(notebook, source.stem)
        notes += problems
    else:
        notebook.metadata[_CHECKSUM] = _checksum(notebook)
        text = nbformat.writes(notebook) + "\n"
    return destination.write(text), notes


def _is_published_notebook(path: Path) -> bool:
    """A published copy that someone has since worked in is a source notebook."""
    with contextlib.suppress(OrtlabError):
        notebook = _read(path)
        return notebook.metadata.get(_CHECKSUM) == _checksum(notebook)
    return False


def _checksum(notebook: NotebookNode) -> str:
    cells = [(cell.source, cell.get("outputs", ())) for cell in notebook.cells]
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()


def _read(path: Path) -> NotebookNode:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json also takes a byte-order mark and UTF-16
    except OSError as error:
        cause = "it is a folder; name one notebook" if path.is_dir() else error.strerror
        raise OrtlabError(f"cannot read {path}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise OrtlabError(f"{path} is not a notebook: its JSON is broken ({error})") from None
    version = [content.get("nbformat"), content.get("nbformat_minor", 0)] if isinstance(content, dict) else [None]
    if not all(isinstance(number, int) for number in version):
        raise OrtlabError(f"{path} is not a notebook: it needs whole numbers as nbformat and nbformat_minor")
    if version[0] not in range(1, nbformat.current_nbformat + 1):
        raise OrtlabError(f"{path} is not a notebook that Jupyter can read: its nbformat is {version[0]}, and not 4")
    try:
        with warnings.catch_warnings(action="ignore"):  # of missing and repeated cell ids, which `normalize` mends
            _, content = nbformat.validator.normalize(content) if "cells" in content else (0, content)
            nbformat.validate(content, relax_add_props=True)
            return nbformat.convert(nbformat.reader.reads(json.dumps(content)), 4)
    except nbformat.ValidationError as error:
        place = "/".join(map(str, error.absolute_path))
        raise OrtlabError(f"{path} is not a valid notebook: {error.message[:200]} (at /{place})") from None
    except Exception as error:  # nbformat assumes much of the structure before it checks it
        raise OrtlabError(f"{path} is not a valid notebook: {type(error).__name__}: {error}") from None


def _keep_looking_for_replies(kernel: Any) -> None:
    """nbclient answers an Output widget on the socket that it is waiting on, and can so miss the signal of a reply."""
    receive = kernel.shell_channel.get_msg

    async def receive_in_slices(timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 1:
            with contextlib.suppress(queue.Empty):
                return await receive(timeout=1)
        return await receive(timeout=max(left, 0))

    kernel.shell_channel.get_msg = receive_in_slices


def _execute(notebook: NotebookNode, path: Path, timeout: int | None) -> None:
    import zmq
    from jupyter_client.kernelspec import NoSuchKernel
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
    from traitlets.config import Config

    started = []

    def note_start(cell: NotebookNode, cell_index: int, **_: Any) -> None:
        started.append(cell_index + 1)
        if cell.cell_type == "code" and cell.source.strip():
            # A kernel that is asked to leave in the middle of a cell prints tracebacks of its own.
            client.shutdown_kernel = "immediate"

    def note_end(**_: Any) -> None:
        client.shutdown_kernel = "graceful"

    client: Any = NotebookClient(
        notebook,
        timeout=timeout,
        resources={"metadata": {"path": str(path.parent)}},
        record_timing=False,
        coalesce_streams=True,
        on_cell_start=note_start,
        on_cell_executed=note_end,
        on_notebook_start=lambda **_: _keep_looking_for_replies(client.kc),
        config=Config(KernelManager={"transport_encryption": "auto" if zmq.has("curve") else "disabled"}),
    )
    try:
        client.execute()
    except CellExecutionError as error:
        cause = _COLOUR_CODE.sub("", f"{error.ename}: {error.evalue}")
        raise OrtlabError(f"cell {started[-1]} of {path} failed: {cause}") from None
    except CellTimeoutError:
        raise OrtlabError(f"cell {started[-1]} of {path} ran for more than {timeout} s") from None
    except DeadKernelError:
        raise OrtlabError(f"the kernel died in cell {started[-1]} of {path}") from None
    except NoSuchKernel as error:
        raise OrtlabError(f"{path} asks for the kernel {error.name!r}, which is not installed") from None
    except RuntimeError as error:
        if started:
            raise
        atexit.unregister(client._cleanup_kernel)  # nbclient leaves it in place, where it would print a traceback
        raise OrtlabError(f"the kernel that {path} asks for does not start ({error})") from None
