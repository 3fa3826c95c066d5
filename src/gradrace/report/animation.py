"""Plays charts as an animated GIF."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gradrace.report.chart import Chart
from gradrace.report.figure import MARKER_ZORDER, new_figure
from gradrace.report.fonts import text_style
from gradrace.report.labels import clock_text
from gradrace.report.views import frame_times

_FRAMES = 80
_DOTS_PER_INCH = 90
_FRAME_MS, _PAUSE_MS = 90, 2000


def save_animation(charts: list[Chart], title: str, unit: str, path: Path) -> None:
    """Writes the GIF. Its counter is in `unit`, which is steps or epochs."""
    frames = _frames(charts, title, unit)
    # With one palette for all frames, each stores only what changed.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [*[_FRAME_MS] * len(rest), _PAUSE_MS]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)


def _frames(charts: list[Chart], title: str, unit: str) -> list[Image.Image]:
    """Returns the frames. What stands still is drawn once, and only the rest again for each."""
    figure, players = new_figure(charts, title)
    figure.set_dpi(_DOTS_PER_INCH)
    canvas: Any = figure.canvas
    clock = figure.text(0.99, 0.985, "", ha="right", va="top", animated=True, in_layout=False)
    for artist in (artist for play in players for artist in play(0)):
        artist.set_animated(True)
    # Markers are drawn again in each frame, so that they stay above the paths.
    markers = [line for ax in figure.axes for line in ax.lines if line.zorder >= MARKER_ZORDER]
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    for time in frame_times(charts, _FRAMES):
        canvas.restore_region(background)
        now = clock_text(unit, time)
        clock.set(text=now, **text_style(now))
        moved = [artist for play in players for artist in play(time)]
        for artist in sorted([*moved, *markers, clock], key=lambda each: each.get_zorder()):
            figure.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3].copy()))
    return frames
