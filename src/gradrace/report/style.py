"""One colour, dash and marker for each entrant.

The colours are Okabe and Ito's and Paul Tol's, chosen for colour-blind readers. Entrants that share
a colour differ in both dash and marker.
"""

from collections.abc import Iterable
from itertools import chain, cycle, product

from gradrace.racing.entrants import Entrant
from gradrace.report.chart import Style

INK, GREY = "#1b1f24", "#7a828c"
ORANGE, SKY, GREEN, BLUE = "#E69F00", "#56B4E9", "#009E73", "#0072B2"
VERMILION, PINK, WINE, INDIGO = "#D55E00", "#CC79A7", "#882255", "#332288"
# From low ground to high.
GROUND = ("#aebccb", "#d9e0e7", "#fdfdfb")
CONTOURS = 16

_COLOURS = (VERMILION, BLUE, GREEN, PINK, ORANGE, INDIGO, SKY, WINE)
_STROKES = (("solid", "circle"), ("dash", "square"), ("dot", "diamond"), ("dashdot", "triangle"))
_USUAL = {
    "gd": Style(INK),
    "sgd": Style(ORANGE),
    "mbgd": Style(SKY),
    "momentum": Style(BLUE),
    "nesterov": Style(GREEN),
    "adagrad": Style(PINK),
    "adam": Style(VERMILION),
    "rmsprop": Style(ORANGE, *_STROKES[1]),
    "adadelta": Style(SKY, *_STROKES[1]),
    "adamax": Style(WINE, *_STROKES[1]),
    "nadam": Style(INDIGO, *_STROKES[2]),
    "adamw": Style(VERMILION, *_STROKES[2]),
    "amsgrad": Style(GREEN, *_STROKES[2]),
    "radam": Style(PINK, *_STROKES[2]),
    "lion": Style(ORANGE, *_STROKES[3]),
    "newton": Style(INK, *_STROKES[3]),
    "lbfgs": Style(GREY, *_STROKES[1]),
}


def styles(entrants: Iterable[Entrant]) -> dict[str, Style]:
    """By label. A built-in rule looks the same in every race, unless it enters twice."""
    listed, chosen = list(entrants), dict[str, Style]()
    for entrant in listed:
        if (usual := _USUAL.get(entrant.rule.name)) and usual not in chosen.values():
            chosen[entrant.label] = usual
    every = [Style(colour, *stroke) for stroke, colour in product(_STROKES, _COLOURS)]
    taken = {style.colour for style in chosen.values()}
    free = [style for style in every if style not in chosen.values()]
    spare = chain(sorted(free, key=lambda s: (s.dash != "solid", s.colour in taken)), cycle(every))
    return {entrant.label: chosen.get(entrant.label) or next(spare) for entrant in listed}
