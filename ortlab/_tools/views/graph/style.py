"""Colours and type of the picture, in light and dark."""

from typing import Literal

Theme = Literal["light", "dark", "auto"]
Color = Literal["engine", "stash", "time", "activation", "gradient"]

_COLOURS = {  # name: (light, dark)
    "paper": ("#ffffff", "#14171c"),
    "panel": ("#f7f8fa", "#1b1f26"),
    "ink": ("#1b2330", "#e8ecf2"),
    "muted": ("#596579", "#a0abbb"),
    "rule": ("#d5dae3", "#39414e"),
    "wire": ("#8490a3", "#7a8699"),
    "ort": ("#2f6fdb", "#6ea4ff"),
    "ort_edge": ("#a5c1f0", "#36568c"),
    "ort_fill": ("#ecf3fe", "#1a2941"),
    "pythonop": ("#7d3ad6", "#c09bff"),
    "pythonop_fill": ("#f2e9ff", "#31224d"),
    "torch": ("#c4530a", "#ffa45e"),
    "torch_fill": ("#fff3e6", "#3a2715"),
    "stash": ("#09725f", "#62dcc0"),
    "stash_fill": ("#c3ebe0", "#174a41"),
    "recomputed": ("#c2256e", "#ff8dbb"),
    "recomputed_fill": ("#fdebf3", "#3d1d2d"),
    "heat_stash": ("#2cc7a0", "#0f8068"),
    "heat_time": ("#ff8a5c", "#b5431c"),
    "heat_activation": ("#5aa2ff", "#2361b8"),
    "heat_gradient": ("#f2a51a", "#96610a"),
    "frozen": ("#0b7499", "#7fd3f0"),
    "alarm": ("#c81e1e", "#ff8585"),
    "alarm_fill": ("#fde3e3", "#4a1c1f"),
    "focus": ("#111827", "#ffffff"),
    "match": ("#eab308", "#facc15"),
}

# Plain selectors and literal colours, since resvg and drawing programs know no CSS variables.
_RULES = """
text | font-family: 'Helvetica Neue', Arial, 'Liberation Sans', sans-serif; font-size: 12px; fill: {ink}
.og-paper | fill: {paper}
.og-heading | font-size: 16px; font-weight: 700
.og-title | font-weight: 700
.og-muted | fill: {muted}; font-size: 11px
.og-column | fill: {muted}; font-size: 11px; font-weight: 700; letter-spacing: 1px
.og-total | fill: {stash}; font-size: 11px
.og-notice | fill: {muted}
.og-alarming | fill: {alarm}
.og-frame | fill: {wire}; fill-opacity: 0.045; stroke: {rule}
.og-band | fill: {wire}; fill-opacity: 0.09
.og-pill | fill: {paper}; stroke: {rule}
.og-times rect | fill: {ink}
.og-times text | fill: {paper}; font-size: 11px; font-weight: 700
.og-chevron | fill: none; stroke: {muted}; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round
.og-line | fill: none; stroke: {wire}; stroke-width: 1.2
.og-arrow | fill: {wire}
.og-rebuilt .og-line | stroke: {recomputed}; stroke-opacity: 0.7
.og-rebuilt .og-arrow | fill: {recomputed}
.og-pairing | stroke: {wire}; stroke-opacity: 0.6; stroke-dasharray: 1 4; stroke-linecap: round
.og-boundary | stroke: {pythonop}; stroke-width: 1.5
.og-ribbon | fill: {stash_fill}
.og-badge rect | fill: {paper}; stroke: {stash}; stroke-opacity: 0.55
.og-badge text | fill: {stash}; font-size: 11px; font-weight: 700
.og-ort .og-box | fill: {ort_fill}; stroke: {ort_edge}
.og-pythonop .og-box | fill: {pythonop_fill}; stroke: {pythonop}; stroke-width: 1.8
.og-torch .og-box | fill: {torch_fill}; stroke: {torch}; stroke-dasharray: 4 2.5
.og-rebuilt .og-box | fill: {recomputed_fill}; stroke: {recomputed}; stroke-opacity: 0.6
.og-no-gradient .og-box | fill: {panel}; stroke: {wire}; stroke-opacity: 0.55
.og-no-gradient .og-title | fill: {muted}
.og-heated .og-box | fill: {paper}
.og-heated .og-muted | fill: {ink}
.og-heat-stash | fill: {heat_stash}
.og-heat-time | fill: {heat_time}
.og-heat-activation | fill: {heat_activation}
.og-heat-gradient | fill: {heat_gradient}
.og-damaged .og-box | fill: {alarm_fill}
.og-damaged .og-figure | fill: {alarm}
.og-first-nonfinite .og-box | fill: {alarm_fill}; stroke: {alarm}; stroke-width: 2; stroke-opacity: 1
.og-alarm rect | fill: {alarm}
.og-alarm text | fill: {paper}; font-size: 11px; font-weight: 700
.og-mark-frozen | fill: {frozen}
.og-flake | stroke: {frozen}; stroke-width: 1.4; stroke-linecap: round
.og-mark-detach | fill: {ink}
.og-stop | stroke: {ink}; stroke-width: 2.2
.og-mark-ort | fill: {ort}
.og-mark-pythonop | fill: {pythonop}
.og-mark-torch | fill: {torch}
.og-mark-recomputed | fill: {recomputed}
.og-turn | fill: none; stroke: {recomputed}; stroke-width: 1.6
.og-count | font-size: 11px; font-weight: 700
"""


def _palette(theme: Theme) -> dict[str, str]:
    return {name: dark if theme == "dark" else light for name, (light, dark) in _COLOURS.items()}


def page_stylesheet(theme: Theme) -> str:
    """Those of `stylesheet`, and the colours as variables for what is around the picture."""
    variables = "".join(f"--og-{name}:{value};" for name, value in _palette(theme).items())
    return f".og-{theme}{{color-scheme:{theme};{variables}}}{stylesheet(theme)}"


def stylesheet(theme: Theme) -> str:
    """Rules that apply only inside an element of class `og-<theme>`."""
    if theme not in ("light", "dark", "auto"):
        raise ValueError(f"theme must be 'light', 'dark' or 'auto', not {theme!r}")
    if theme == "auto":
        return f"{_rules('auto', 'light')}@media (prefers-color-scheme: dark){{{_rules('auto', 'dark')}}}"
    return _rules(theme, theme)


def _rules(scope: Theme, theme: Theme) -> str:
    rules = (line.split(" | ") for line in _RULES.format(**_palette(theme)).strip().splitlines())
    return "".join(f".og-{scope} {selector}{{{body}}}" for selector, body in rules)
