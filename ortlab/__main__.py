"""The `ortlab` command."""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import ortlab
from ortlab._base.files import Destination
from ortlab._step.units import printable
from ortlab._tools.doctor import packages, runtime


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (ortlab.OrtlabError, OSError) as error:
        print(f"ortlab {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ortlab", description="Train PyTorch models on ONNX Runtime in Jupyter.")
    parser.add_argument("--version", action="version", version=f"ortlab {ortlab.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    doctor = commands.add_parser("doctor", help="check the installation, and name the command that mends it")
    doctor.set_defaults(run=_doctor)

    runtimes = commands.add_parser("runtime", help="show which ONNX Runtime is installed, or swap it for another")
    runtimes.add_argument("name", nargs="?", choices=packages.RUNTIMES, help="the runtime to install with pip")
    runtimes.set_defaults(run=_runtime)

    tutorials = commands.add_parser("tutorials", help="copy the tutorials and their data into a folder")
    tutorials.add_argument("folder", type=_path, metavar="DIR", help="made if missing; your changes in it are kept")
    tutorials.add_argument("--force", action="store_true", help="replace the files that differ from the course's")
    tutorials.set_defaults(run=_tutorials)

    publish = commands.add_parser("publish", help="write a copy of a notebook that reads without a kernel")
    publish.add_argument("notebook", type=_path, metavar="NOTEBOOK")
    publish.add_argument("-o", "--output", type=_path, help="an .html or .ipynb file (default: NOTEBOOK as .html)")
    publish.add_argument("--execute", action="store_true", help="run the notebook first, in its own folder")
    publish.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="limit for one cell (default: none)")
    publish.add_argument("--force", action="store_true", help="replace a file that this command did not write")
    publish.set_defaults(run=_publish)
    return parser


def _seconds(text: str) -> int:
    if not text.isdecimal() or len(text) > 6 or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number of seconds from 1 to 999999, not {text!r:.30}")
    return int(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on a name such as "~draft")


def _quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


def _doctor(options: argparse.Namespace) -> int:
    checkup = ortlab.doctor()
    print(checkup)
    return 0 if checkup.ok else 1


def _runtime(options: argparse.Namespace) -> int:
    print(printable(runtime.swap(options.name) if options.name else runtime.overview().text()))
    return 0


def _tutorials(options: argparse.Namespace) -> int:
    # A wheel carries the tutorials inside the package; in a checkout they lie beside the package.
    package = Path(__file__).parent
    course = package / "_course" if (package / "_course").is_dir() else package.parent
    copied = 0
    for source in sorted(filter(Path.is_file, [*course.glob("notebooks/*"), *course.glob("data/*")])):
        copy = options.folder / source.relative_to(course)
        existing = copy.read_bytes() if copy.is_file() else b""
        if existing == source.read_bytes():
            continue
        if existing and not options.force:
            print(printable(f"Kept your {copy}; --force replaces it with the course's"))
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        Destination(copy, "`ortlab tutorials`", lambda _: False, force=options.force).write(source.read_bytes())
        copied += 1
    print(printable(f"Copied {copied} files. Open them with: jupyter lab {_quoted(options.folder)}"))
    return 0


def _publish(options: argparse.Namespace) -> int:
    from ortlab._tools.sharing.publish import publish

    output, notes = publish(
        options.notebook, options.output, execute=options.execute, timeout=options.timeout, force=options.force
    )
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    print(printable(f"Wrote {output}"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
