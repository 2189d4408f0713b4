"""Rules of the source that import-linter cannot state."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

PACKAGE = Path(__file__).parents[1] / "ortlab"
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
CLASSES = [(file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
PRIVATE_MEMBERS = {"_parameters", "_buffers", "_version", "_base", "_schema", "_cdata", "_sequence_nr", "_forward_cls"}


def is_private(dotted):
    return dotted.startswith("torch.") and any(part[0] == "_" and part[-1] != "_" for part in dotted.split("."))


def private_names_of_torch(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(is_private, (module + each.name for each in node.names))
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if is_private(ast.unparse(node)) or (node.attr in {*PRIVATE_MEMBERS, "_modules"} and not is_own):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and node.value in (*PRIVATE_MEMBERS, "_modules", "_buffers_"):
            yield node.value


def test_private_names_of_torch_stay_in_their_folder():
    found = {file: list(private_names_of_torch(tree)) for file, tree in TREES.items()}
    inside = {file for file in found if file.startswith(("_base/torch_internals/", "_capture/dynamo/"))}
    assert any(found[file] for file in inside)
    assert {file: names for file, names in found.items() if names and file not in inside} == {}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("ortlab", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {"ortlab"} for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_the_package_imports_no_test_library():
    graph = grimp.build_graph("ortlab", include_external_packages=True, cache_dir=None)
    assert "torch" in graph.modules and not graph.modules & {"unittest", "pytest"}


def test_each_class_has_a_name_of_its_own():
    files = defaultdict(list)
    for file, node in CLASSES:
        files[node.name.lstrip("_")].append(file)
    assert {name: where for name, where in files.items() if len(where) > 1} == {}


def test_each_class_says_what_it_is():
    assert [f"{file}: {node.name}" for file, node in CLASSES if not ast.get_docstring(node)] == []


def test_the_cpu_is_hardly_named_outside_the_providers():
    files = [file for file in TREES if not file.startswith("_engine/providers/")]
    lines = [(file, line) for file in files for line in (PACKAGE / file).read_text("utf-8").splitlines()]
    naming = [f"{file}: {line.strip()}" for file, line in lines if "cpu" in line.lower()]
    assert 0 < len(naming) <= 15, naming
