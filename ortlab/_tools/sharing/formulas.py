"""Typesets TeX as MathML, which a browser shows with no script and no download."""

import re
from html import escape, unescape
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"
_DEFINITION = re.compile(
    rf"\\(?:(?:re)?newcommand|DeclareMathOperator|def)\*?\s*(?:\{{\\\w+\}}|\\\w+)\s*(?:\[\d\]|(?:#\d)+)?\s*{_GROUP}"
)
_DELIMITED = re.compile(
    r"\\\$|\$\$(?P<block>.+?)\$\$|\\\[(?P<bracketed>.+?)\\\]|\$(?P<inline>.+?)\$|\\\((?P<round>.+?)\\\)"
    r"|(?P<environment>\\begin\{(?P<name>[a-zA-Z*]+)\}.+?\\end\{(?P=name)\})",
    re.DOTALL,
)
_BLOCKS = "block", "bracketed", "environment"
_UNKNOWN_COMMAND = re.compile(r">(\\[a-zA-Z]+)<")
# MathJax knows these environments, and latex2mathml only their equals. Equations are not numbered in Jupyter.
_SPELLINGS = [
    (re.compile(r"\\(begin|end)\{(?:aligned|align|eqnarray\*?|split)\}"), r"\\\1{align*}"),
    (re.compile(r"\\(begin|end)\{(?:gather\*?|gathered|multline\*?)\}"), r"\\\1{matrix}"),
    (re.compile(r"\\(?:begin|end)\{(?:equation\*?|displaymath)\}|\\label\{[^{}]*\}|\\nonumber|\\notag"), ""),
    (re.compile(r"\\renewcommand"), r"\\newcommand"),
]


def _mathml(tex: str, is_block: bool) -> str:
    braces = re.sub(r"\\.", "", tex)
    if braces.count("{") != braces.count("}"):
        raise ValueError("latex2mathml would leave out what is in the open brace")
    root = convert_to_element(tex, display="block" if is_block else "inline")
    for element in root.iter():  # its own writer would turn the `<eos>` of a \text into a tag
        element.text = element.text and unescape(element.text)
    return ElementTree.tostring(root, encoding="unicode", short_empty_elements=False)


class Typesetter:
    """Sets the formulas of one notebook in order, since a macro holds for those that follow it."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._definitions = ""

    def formula(self, tex: str, is_block: bool) -> str:
        spelt = tex
        for pattern, spelling in _SPELLINGS:
            spelt = pattern.sub(spelling, spelt)
        self._definitions += "".join(_DEFINITION.findall(spelt))
        if not (spelt := _DEFINITION.sub("", spelt).strip()):
            return ""
        try:
            mathml = _mathml(self._definitions + spelt, is_block)
        except Exception:  # its errors have no common class, and all mean that it cannot read this TeX
            self.problems.append(f"this TeX could not be typeset, and is shown as its source: {tex.strip():.70}")
            return f"<code>{escape(tex)}</code>"
        self.problems += [f"the TeX command {name} is not known" for name in _UNKNOWN_COMMAND.findall(mathml)]
        return f'<span class="ortlab-formula">{mathml}</span>' if is_block else mathml

    def among_text(self, text: str, is_html: bool = False) -> str:
        """Text with formulas in it, as in a text/latex output."""
        plain = str if is_html else escape
        parts, end = [], 0
        for match in _DELIMITED.finditer(text):
            kind = next((name for name, found in match.groupdict().items() if found), None)
            parts.append(plain(text[end : match.start()]))
            if kind is None:
                parts.append("$")
            else:
                parts.append(self.formula(unescape(match[kind]) if is_html else match[kind], kind in _BLOCKS))
            end = match.end()
        return "".join([*parts, plain(text[end:])])
