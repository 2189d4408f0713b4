"""How every command writes a file: it replaces only what it wrote itself, and a failure leaves the old file whole."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ortlab._base.errors import OrtlabError


class Destination:
    """A file that `command` is about to write. Make it before any long work, since that is when it refuses.

    `is_own(path)` tells whether the same command wrote the file that is there now. Such a file may be replaced, and so
    may an empty one; any other needs `force`. A symbolic link stays, and the file that it points to is written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        command: str,
        is_own: Callable[[Path], bool],
        *,
        force: bool = False,
        suffixes: Sequence[str] = (),
    ) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as "~draft")
        self.target = Path(os.path.realpath(self.path))
        self._command = command
        self._is_own = is_own
        self._force = force
        if suffixes and self.path.suffix.lower() not in suffixes:
            raise OrtlabError(f"cannot write {self.path}: its name must end in {' or '.join(suffixes)}")
        self._check()

    def write(self, content: str | bytes) -> Path:
        """Writes the whole file, text as UTF-8, and returns its path."""
        with replacing(self) as draft:
            draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        return self.path

    def _check(self) -> None:
        with _short_errors(self.path):
            if obstacle := self._obstacle():
                raise OrtlabError(f"cannot write {self.path}: {obstacle}")

    def _obstacle(self) -> str | None:
        folder = self.target.parent
        if not folder.is_dir():
            return f"there is no folder {folder}"
        if not os.access(folder, os.W_OK):
            return f"the folder {folder} is read-only"
        try:
            status = self.target.stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not an ordinary file"
        if self._force:
            return None
        cure = "Choose another name, or replace it with --force (in Python, force=True)."
        if status.st_size and not self._is_own(self.target):
            return f"it exists, and {self._command} did not write it. {cure}"
        if not status.st_mode & stat.S_IWUSR or not os.access(self.target, os.W_OK):
            return f"it is read-only. {cure}"
        return None


def starts_with(pattern: str) -> Callable[[Path], bool]:
    """An `is_own` for a command whose files can be told by a regular expression for their first megabyte."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern.encode(), file.read(1 << 20), re.DOTALL) is not None

    return matches


@contextlib.contextmanager
def replacing(main: Destination, *companions: Destination) -> Iterator[Path]:
    """Yields a path in a hidden folder, at which the block writes `main`. The files arrive only if it succeeds.

    Companions belong with the main file, as weights with a graph. The block writes each beside that path, under the
    name of its own `path`. One that it does not write is out of date, so the old file of that name is removed.
    """
    with _short_errors(main.path), contextlib.ExitStack() as hidden_folders:

        def hidden_folder_beside(destination: Destination) -> Path:
            folder = tempfile.TemporaryDirectory(prefix=".ortlab-", dir=destination.target.parent)
            return Path(hidden_folders.enter_context(folder))

        drafts = hidden_folder_beside(main)
        yield drafts / main.path.name

        # Everything that needs room on a disk comes first. A link may lead to another disk.
        ready = {each: hidden_folder_beside(each) / "new" for each in (main, *companions)}
        for destination, new in ready.items():
            destination._check()  # another program may have written the file meanwhile
            draft = drafts / destination.path.name
            if destination is main or draft.exists():
                _make_ready(draft, new, destination.target)
        with contextlib.ExitStack() as undo:
            for companion in companions:
                new, target = ready[companion], companion.target
                if target.exists():
                    undo.callback(target.replace(new.with_name("old")).replace, target)
                if new.exists():
                    undo.callback(new.replace(target).unlink)
            ready[main].replace(main.target)
            undo.pop_all()


def _make_ready(draft: Path, new: Path, target: Path) -> None:
    """Moves the draft to `new`, with the permissions of the file that it replaces, or else those of any new file."""
    new.touch()
    mode = stat.S_IMODE((target if target.exists() else new).stat().st_mode)
    shutil.move(draft, new)
    with new.open("r+b") as file:
        os.fsync(file)  # some file systems only now say that they are full
    new.chmod(mode)


@contextlib.contextmanager
def _short_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OrtlabError(f"cannot write {path}: {error.strerror or error}") from None
