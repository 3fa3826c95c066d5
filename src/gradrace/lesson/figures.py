"""Gathers what the page needs to run a scene itself. Its `live` is what runs.js takes."""

from typing import Any

import numpy as np

from gradrace.lesson.scenes import LineData, Scene, Track
from gradrace.report.live import as_base64, shuffles
from gradrace.report.planes import user_units
from gradrace.report.problem_kinds import kind_of
from gradrace.report.scripts import objective_scripts, step_scripts
from gradrace.rules.tracing import trace_step


def scene_data(scene: Scene) -> dict[str, Any]:
    """Returns a scene as JSON values, with its rules and its loss printed as JavaScript."""
    return {
        "live": _live(scene),
        "solved": [
            {"name": name, "path": track.path.tolist()}
            for name, track in scene.tracks.items()
            if not track.record.setup.rule
        ],
        "length": scene.length,
        "opensAt": scene.opens_at,
        "window": scene.window,
        "panels": [panel._asdict() for panel in scene.panels],
        "sliders": {f"rule.{setting}": symbol for setting, symbol in scene.sliders.items()},
        "floor": scene.floor,
        "landmarks": [
            {"at": each.at.tolist(), "isMinimum": each.is_minimum} for each in scene.landmarks
        ],
        "table": _table(scene, scene.source) if isinstance(scene.source, LineData) else None,
    }


def _table(scene: Scene, table: LineData) -> dict[str, Any]:
    """Returns the points, and what turns the parameters into a line in the points' own units."""
    matrix, shift = user_units(scene.problem)
    return {
        "points": np.column_stack([table.x, table.y]).tolist(),
        "matrix": matrix.tolist(),
        "shift": shift.tolist(),
    }


def _live(scene: Scene) -> dict[str, Any]:
    problem = scene.problem
    objective = kind_of(problem).live_objective()
    assert objective
    tracks = {name: track for name, track in scene.tracks.items() if track.record.setup.rule}
    seeds = [track.record.seed for track in tracks.values() if track.record.setup.batch_size]
    return {
        "start": problem.start.tolist(),
        **objective_scripts(objective, problem.size),
        "allRows": problem.rows,
        "draws": as_base64(shuffles(problem.rows, scene.length, seeds[0])) if seeds else "",
        "entrants": [_entrant(scene, name, track) for name, track in tracks.items()],
    }


def _entrant(scene: Scene, name: str, track: Track) -> dict[str, Any]:
    setup = track.record.setup
    assert setup.rule
    step = trace_step(setup.rule, scene.problem.target())
    return {"name": name, "batch": setup.batch_size, **step_scripts(step, track.rate)}
