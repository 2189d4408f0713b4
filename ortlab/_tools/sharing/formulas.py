"""Typesets TeX as MathML, which a browser shows with no script and no download."""

import contextlib
import re
import unicodedata
from html import escape, unescape
from typing import Any
from xml.etree import ElementTree

from latex2mathml.commands import FUNCTIONS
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
_FUNCTION_NAMES = {command.removeprefix("\\") for command in FUNCTIONS}
_BLOCKS = "block", "bracketed", "environment"
_UNKNOWN_COMMAND = re.compile(r">(\\[a-zA-Z]+)<")
# MathJax knows these environments, and latex2mathml only their equals. Equations are not numbered in Jupyter.
_SPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(r"\\(begin|end)\{(?:aligned|align|eqnarray\*?|split)\}"), r"\\\1{align*}"),
    (re.compile(r"\\(begin|end)\{(?:gather\*?|gathered|multline\*?)\}"), r"\\\1{matrix}"),
    (re.compile(r"\\(?:begin|end)\{(?:equation\*?|displaymath)\}|\\label\{[^{}]*\}|\\nonumber|\\notag"), ""),
    (re.compile(r"\\renewcommand"), r"\\newcommand"),
    (re.compile(r"\\tag\b"), r"\\qquad\\tag"),
    (re.compile(rf"\\substack\s*({_GROUP})"), lambda match: rf"\begin{{matrix}}{match[1][1:-1]}\end{{matrix}}"),
]
_NOT_TEXT = re.compile(r"(<(script|style|pre|code|textarea|svg)\b.*?(?:</\2>|$)|<[^<>]*>)", re.DOTALL | re.IGNORECASE)


def _mathml(tex: str, is_block: bool) -> str:
    braces = re.sub(r"\\.", "", tex)
    if braces.count("{") != braces.count("}"):
        raise ValueError("latex2mathml would leave out what is in the open brace")
    root = convert_to_element(tex, display="block" if is_block else "inline")
    del root.attrib["xmlns"]  # HTML needs none, and nbconvert would put a prefix on the tags in a heading
    for element in root.iter():
        _fit_to_browsers(element)
    # Its own writer would turn the `<eos>` of a \text into a tag.
    return ElementTree.tostring(root, encoding="unicode", short_empty_elements=False)


def _fit_to_browsers(element: ElementTree.Element) -> None:
    """They know only the core of MathML, which has no bold or double-struck letters but those of Unicode."""
    element.text = element.text and unescape(element.text)
    if (variant := element.get("mathvariant")) and element.text:
        element.text = "".join(_styled(letter, variant) for letter in element.text)
    if "minsize" in element.attrib:
        element.set("stretchy", "true")
    if element.tag == "mi" and element.text in _FUNCTION_NAMES:
        element.set("class", "ortlab-function")


def _styled(letter: str, variant: str) -> str:
    name = re.sub(r"LATIN |GREEK |LETTER ", "", unicodedata.name(letter, ""))
    for candidate in f"MATHEMATICAL {variant.replace('bold-', 'bold ')} {name}", f"{variant} {name}":
        with contextlib.suppress(KeyError):
            return unicodedata.lookup(candidate)
    return letter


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

    def among_html(self, markup: str) -> str:
        """An HTML output. As in Jupyter, a formula lies between two tags, and not in code."""
        if "tex2jax_ignore" in markup:
            return markup
        parts = _NOT_TEXT.split(markup)
        texts, tags = parts[::3], parts[1::3]
        return "".join(self.among_text(text, is_html=True) + tag for text, tag in zip(texts, [*tags, ""], strict=True))

    def among_text(self, text: str, is_html: bool = False) -> str:
        """Text with formulas in it, as in a text/latex output."""
        plain = str if is_html else escape
        parts = []
        end = 0
        for match in _DELIMITED.finditer(text):
            kind = next((name for name, found in match.groupdict().items() if found), None)
            parts.append(plain(text[end : match.start()]))
            if kind is None:
                parts.append("$")
            else:
                parts.append(self.formula(unescape(match[kind]) if is_html else match[kind], kind in _BLOCKS))
            end = match.end()
        return "".join([*parts, plain(text[end:])])
