"""Writing a file so that a failure leaves the earlier one as it was."""

from pathlib import Path

from ortlab._base.errors import OrtlabError


def check_destination(path: Path, *suffixes: str) -> None:
    """Called before the slow work, so that a typing mistake does not waste it."""
    if path.suffix.lower() not in suffixes:
        raise OrtlabError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise OrtlabError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise OrtlabError(f"cannot write {path}: there is no folder {path.parent}")
