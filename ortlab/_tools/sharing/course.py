"""`ortlab tutorials`: copies the course out of the package."""

from pathlib import Path

from ortlab._base.files import Destination

_PACKAGE = Path(__file__).parents[2]


def copy_course(folder: Path, force: bool = False) -> tuple[list[Path], list[Path]]:
    """Returns the files that were copied, and those that differ from the course's and were left alone."""
    # A wheel carries the course inside the package; in a checkout it lies beside the package.
    course = _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent
    copied, kept = [], []
    for part in "notebooks", "data":
        (folder / part).mkdir(parents=True, exist_ok=True)
        for source in sorted(filter(Path.is_file, (course / part).iterdir())):
            copy = folder / part / source.name
            content = source.read_bytes()
            if not force and copy.is_file() and copy.read_bytes() not in (b"", content):
                kept.append(copy)
            elif not copy.is_file() or copy.read_bytes() != content:
                copied.append(Destination(copy, "`ortlab tutorials`", lambda _: False, force=force).write(content))
    return copied, kept
