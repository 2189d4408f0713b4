"""What a Graph gives without a browser."""

import io
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from PIL import Image

from ortlab._tools.notebook.graph import StepGraph

from .scripted import Outline
from .steps import StepBuilder, transformer

HOSTILE = '<img src=x onerror=alert(1)>"&\x00\x1b'


def with_class(svg, name):
    return [element for element in ElementTree.fromstring(svg).iter() if name in element.get("class", "").split()]


def words(element):
    return " ".join(element.itertext())


def test_a_python_op_is_paired_with_its_gradient_and_shows_what_crosses():
    forward, backward, _legend = with_class(StepGraph(transformer(experts=True)).svg(), "og-pythonop")
    assert forward.get("data-key") == backward.get("data-key")
    assert "(513, float32[4, 128, 256], int64[512], 'top1')" in words(forward)
    assert "528.4 kB in, 524.3 kB out" in words(forward)
    assert "PythonOpGrad" in words(backward)
    assert "saved: int64[512]" in words(backward)


def test_stash_and_recompute_are_marked():
    svg = StepGraph(transformer(recompute=("Gelu",)), module="blocks.1.mixer", depth=2).svg()
    assert [words(badge) for badge in with_class(svg, "og-stash")] == ["524.3 kB", "2.0 MB", "524.3 kB"]
    assert [card.get("aria-label") for card in with_class(svg, "og-recomputed")] == ["Gelu, recomputed, backward, ORT"]


def test_cards_name_what_the_user_wrote_and_what_a_rewritten_node_is_part_of():
    net = StepBuilder()
    x = net.add("Mul", "", net.linear("head", net.add("Cast", "")), torch_op="cross_entropy")
    net.add("Exp", "", x, torch_op="cross_entropy", attributes={"part of": "LogSoftmax"})
    step = net.step(backward=False)
    assert "cross_entropy LogSoftmax, Mul" in str(StepGraph(step, depth=1))
    labels = [card.get("aria-label") for card in with_class(StepGraph(step, depth=2).svg(), "og-card")]
    assert labels[-2:] == ["Mul, for cross_entropy, forward, ORT", "Exp, in LogSoftmax, forward, ORT"]


def test_colour_follows_the_stash_or_the_time():
    def hottest(graph, color):
        shades = {
            card.get("aria-label"): float(shade.get("opacity"))
            for card in with_class(graph.svg(), "og-card")
            for shade in card.findall(f"*[@class='og-heat-{color}']")
        }
        return max(shades, key=shades.get)

    step = transformer()
    assert hottest(StepGraph(step, depth=2, color="stash"), "stash").startswith("attention")
    nodes = tuple(replace(node, seconds=1.0 if node.op == "GatherGrad" else 0.001) for node in step.nodes)
    assert hottest(StepGraph(replace(step, nodes=nodes), color="time"), "time") == "embed, GatherGrad, backward, ORT"


def test_without_gradients_there_is_only_the_forward_side():
    graph = StepGraph(transformer(backward=False))
    assert with_class(graph.svg(), "og-forward")
    assert "backward" not in (graph.svg() + str(graph)).lower()


def test_a_step_with_no_nodes_says_so():
    graph = StepGraph(StepBuilder().step())
    assert "No operator ran" in graph.svg()
    assert "0 forward nodes" in str(graph)


def test_users_text_stays_text():
    graph = StepGraph(replace(transformer(experts=True, mixer=HOSTILE), model=HOSTILE))
    root = ElementTree.fromstring(graph.svg("auto"))
    assert "<img src=x onerror=alert(1)>" in words(root)
    assert {element.tag.split("}")[1] for element in root.iter()} <= {
        "svg", "style", "g", "title", "rect", "path", "circle", "text", "tspan",
    }  # fmt: skip
    assert "\x1b" not in str(graph)


def test_the_text_tree():
    assert str(StepGraph(transformer(1, experts=True), module="blocks.0.mixer")).splitlines() == [
        "Net.blocks.0.mixer: train · 5 forward and 8 backward nodes · 3.1 MB stashed",
        "forward                      stash  backward",
        "├─ aten.cumsum [PyTorch]",
        "├─ Dispatch [PythonOp]      4.1 kB  Dispatch [PythonOpGrad]",
        "│    (513, float32[4, 128, 256], int64[512], 'top1') 528.4 kB in, 524.3 kB out",
        "├─ up Linear              524.3 kB  Gemm, ReduceSum",
        "├─ act GELU                 2.0 MB  GeluGrad",
        "└─ down Linear            524.3 kB  Gemm, ReduceSum",
    ]


def test_files_are_saved_by_their_ending(tmp_path):
    graph = StepGraph(transformer())
    assert graph.save(tmp_path / "step.svg").read_text(encoding="utf-8") == graph.svg()
    assert graph.save(str(tmp_path / "step.txt")).read_text(encoding="utf-8") == f"{graph}\n"
    assert graph.save(tmp_path / "step.onnx").read_bytes() == b"optimized"
    assert graph.save(tmp_path / "back.onnx", stage="backward", region="blocks.2").read_bytes() == b"backward"
    light, dark = Image.open(io.BytesIO(graph.png())), Image.open(graph.save(tmp_path / "step.PNG", theme="dark"))
    assert light.convert("L").getpixel((900, 20)) > 240
    assert dark.convert("L").getpixel((900, 20)) < 40
    assert light.convert("L").crop((30, 20, 100, 60)).getextrema()[0] < 60, "the heading is drawn"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("step.jpg", {}, "must end in .html, .svg, .png, .txt or .onnx"),
        ("step.svg", {"theme": "pink"}, "theme must be"),
        ("step.onnx", {"stage": "best"}, "no stage 'best'; choose from exported, forward"),
        ("step.onnx", {"stage": "backward"}, "ran without gradients"),
        ("step.onnx", {"region": "nowhere"}, "'nowhere' is neither a region"),
    ],
)
def test_a_refused_save_leaves_the_file_alone(tmp_path, name, options, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=message):
        StepGraph(transformer(backward=False)).save(tmp_path / name, **options)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth must be"),
        ({"depth": "2"}, "depth must be"),
        ({"color": "red"}, "color must be"),
        ({"color": "gradient"}, r"record\(values=True\)"),
        ({"module": "block.1"}, "no module 'block.1'; did you mean 'blocks.1'"),
        ({"module": "attention"}, "did you mean 'blocks.0.attention'"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        StepGraph(transformer(), **options)


def test_a_module_is_not_confused_with_one_whose_name_starts_the_same():
    graph = StepGraph(transformer(12), module="blocks.1")
    assert {node.module.split(".")[1] for node in graph.nodes} == {"1"}
    assert list(graph.regions) == ["r2"]


def test_without_a_kernel_the_display_is_a_picture_and_a_tree_and_needs_no_engine():
    script = """
import sys
from ortlab._tools.notebook.graph import StepGraph
from tests.graph.steps import transformer
print(*sorted(StepGraph(transformer())._repr_mimebundle_()[0]), *{"torch", "onnxruntime", "IPython"} & set(sys.modules))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["image/png", "image/svg+xml", "text/html", "text/plain"]


def test_a_narrow_card_keeps_its_facts():
    step = transformer(recompute=("Gelu",))
    nodes = [replace(node, skipped_flops=node.flops) if node.phase == "backward" else node for node in step.nodes]
    outline = Outline(replace(step, nodes=tuple(nodes)), depth=1)
    in_a_panel = outline("String(new Picture(outline, 600).body())")
    assert in_a_panel.count(">50% skipped<") == outline("textTree(outline)").count("50% skip") == 2
