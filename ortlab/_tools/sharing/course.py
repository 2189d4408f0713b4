"""`ortlab tutorials`: copies the course out of the package."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


def copy_course(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files that were copied, and those that were already there and were left alone."""
    # A wheel carries the course inside the package; in a checkout it lies beside the package.
    course = _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent
    copied, kept = [], []
    for part in "notebooks", "data":
        (folder / part).mkdir(parents=True, exist_ok=True)
        for source in sorted(filter(Path.is_file, (course / part).iterdir())):
            copy = folder / part / source.name
            if copy.exists():
                kept.append(copy)
            else:
                copied.append(shutil.copyfile(source, copy))
    return copied, kept
