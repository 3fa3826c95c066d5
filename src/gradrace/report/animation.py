"""A race as a GIF. Only what moves is drawn again for each frame."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gradrace.report.chart import Chart
from gradrace.report.figure import new_figure
from gradrace.report.views import frame_times

_FRAMES = 80
_DOTS_PER_INCH = 90
_FRAME_MS, _PAUSE_MS = 90, 2000


def save_animation(charts: list[Chart], title: str, unit: str, path: Path) -> None:
    figure, players = new_figure(charts, title)
    figure.set_dpi(_DOTS_PER_INCH)
    canvas: Any = figure.canvas
    clock = figure.text(0.99, 0.985, "", ha="right", va="top", animated=True, in_layout=False)
    for artist in (artist for play in players for artist in play(0)):
        artist.set_animated(True)
    landmarks = [line for ax in figure.axes for line in ax.lines if line.get_zorder() >= 5]
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    for time in frame_times(charts, _FRAMES):
        canvas.restore_region(background)
        count = f"{time:,.0f}" if time >= 10 or time.is_integer() else f"{time:.2f}"
        clock.set_text(f"{unit.removesuffix('s')} {count}")
        moved = [artist for play in players for artist in play(time)]
        for artist in sorted([*moved, *landmarks, clock], key=lambda each: each.get_zorder()):
            figure.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3].copy()))
    # With one palette for all frames, each stores only what changed.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [*[_FRAME_MS] * len(rest), _PAUSE_MS]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
