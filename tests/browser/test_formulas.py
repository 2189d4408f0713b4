"""The formulas of a published page, against those that JupyterLab itself shows."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect

from ortlab.__main__ import main

from .jupyterlab import PHONE, open_lab

LONG = " + ".join(rf"\alpha_{at} x^{at}" for at in range(10))
MARKDOWN = [
    r"$\DeclareMathOperator*{\argmin}{arg\,min}$ $\newcommand{\R}{\mathbb{R}}$ $\let\eps\varepsilon$",
    r"$$\argmin_{w \in \R^n} \|Xw - y\|_2^2 + \eps$$",
    r"$\arg\max_k p_k$ and $a \not= b$ and $x \not\in S$",
    r"$$\operatorname*{softmax}_j \left(\frac{QK^\top}{\sqrt{d_k}}\right)$$",
    r"$$\begin{aligned} a &= b \\[4pt] c &< d \end{aligned}$$",
    r"$\text{a\_b}$ and $\text{the norm of $g_{t}$ and $h_t$}$",
    r"$\renewcommand{\R}{\mathbf{R}}$ $\R$ $\newcommand{\norm}[2][2]{\lVert #2 \rVert_{#1}}$ $\norm{x} \norm[1]{y}$",
    "By $\\eqref{loss}$:\n\\begin{equation} L = -\\sum_{i=1}^n y_i \\log p_i \\tag{7} \\label{loss} \\end{equation}",
    "$$\nf(x) = \\begin{cases} x & x > 0 \\\\ 0 & \\text{otherwise} \\end{cases}\n- 1\n* 2\n$$",
    r"$$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \underbrace{a + b}_{c} \sum_{\substack{i < j \\ j < n}} \binom{n}{k}$$",  # noqa: E501
    r"$\boldsymbol{\mu} \mathcal{L} \hat{y} \tilde{x} \nabla_\theta \partial$, \\(a_1 * b_1 * c\\) and \\[\int_0^1 x\,dx\\]",  # noqa: E501
    r"$\require{cancel} \cancel{x} \color{red}{y} \boxed{z} \xrightarrow{f}$",
    "| $p(x|y)$ | *a $b*c$* |\n|---|---|\n| $|x|$ | $5 |",
    "## On $x_1$\n\n<div>$a<b$</div>\n\n`$not$` costs $5\n\nand $6\n\n```\n$nor$\n```\n\n    $this$",
    f"Long: ${LONG}$, and on.\n\n$${LONG} \\tag{{8}}$$",
]
OUTPUTS = [{"text/latex": r"$\displaystyle \sqrt[3]{x}$"}, {"text/markdown": "$e^{i\\pi}$"}]
COUNT = 32
# What MathJax read, less the rows that only group, and how wide it came out, in the size of the text around it.
FORMULAS = """(formulas) => formulas.map((formula) => {
    const outline = (node) => {
        const isToken = ["mi", "mo", "mn", "mtext"].includes(node.localName);
        // MathJax 3 and 4 differ in where they note that a function is applied, and in their character for a norm.
        const inside = isToken ? node.textContent.replace("\\u2061", "").replace("∥", "‖") : [...node.children].map(outline).join("");
        return isToken || ["mrow", "mstyle", "mpadded", "mspace"].includes(node.localName) ? inside : `${node.localName}(${inside})`;
    };
    const width = formula.querySelector("mjx-math, svg").getBoundingClientRect().width;
    const size = parseFloat(getComputedStyle(formula.parentElement).fontSize);
    return [outline(formula.querySelector("mjx-assistive-mml math")), formula.getAttribute("width") ? 0 : width / size];
})"""  # noqa: E501
CUT_OFF = """(formulas) => formulas.filter((formula) => {
    const holder = formula.closest(".ortlab-long-formula") ?? formula;
    const scrolls = getComputedStyle(holder).overflowX === "auto";
    return (scrolls ? holder : formula.firstChild).getBoundingClientRect().right > innerWidth;
}).length"""


def test_a_published_page_shows_jupyterlabs_formulas(server, capsys):
    outputs = [new_output("display_data", data) for data in OUTPUTS]
    cells = [*map(new_markdown_cell, MARKDOWN), new_code_cell("shown", outputs=outputs)]
    nbformat.write(new_notebook(cells=cells), source := server.notebooks / "formulas.ipynb")
    assert main(["publish", str(source)]) == 0
    assert capsys.readouterr().err == ""

    with open_lab(server) as lab:
        lab.open(source)
        expect(formulas := lab.page.locator("mjx-container")).to_have_count(COUNT)
        lab.page.evaluate("document.fonts.ready")
        expected = formulas.evaluate_all(FORMULAS)
    with open_lab(server, viewport=PHONE, offline=True) as reader:
        reader.page.goto(source.with_suffix(".html").as_uri())
        formulas = reader.page.locator("mjx-container")
        found = formulas.evaluate_all(FORMULAS)
        assert [outline for outline, _ in found] == [outline for outline, _ in expected]
        assert [width for _, width in found] == pytest.approx([width for _, width in expected], rel=0.03, abs=0.1)
        assert formulas.evaluate_all(CUT_OFF) == 0
        assert reader.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert reader.problems == []
