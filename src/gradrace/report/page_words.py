"""Every word that a race's page and `gradrace play` show of their own, in the present language.

Each text is a whole template. The page's template and its scripts only fill in the placeholders.
"""

from gradrace.base.messages import translated


def page_words() -> dict[str, str]:
    """Returns the page's templates by the names that page.html and the scripts use."""
    return _report() | _playback() | _sections() | _charts() | _playground() | _steps() | _play()


def _report() -> dict[str, str]:
    return {
        "ranking": translated("Ranking"),
        "glossary": translated("What the words mean"),
        "rules": translated("The rules"),
        "run_again": translated("To run this again"),
    }


def _playback() -> dict[str, str]:
    return {
        "as_it_was_run": translated("The race as it was run"),
        "playback": translated("Playback"),
        "play": translated("Play"),
        "pause": translated("Pause"),
        "time": translated("Time shown"),
        "clock_steps": translated("step {count}"),
        "clock_epochs": translated("epoch {count}"),
        "follow_or_hide": translated(
            "Point at one, or reach it with Tab, to follow its line. Press it to hide it."
        ),
        "at_best_rates": translated("each at its best rate"),
        "at_moderate_rates": translated("each at a moderate rate"),
        "at_one_rate": translated("all at one rate, {rate}"),
    }


def _sections() -> dict[str, str]:
    return {
        "model_title": translated("The model"),
        "paths_title": translated("Paths"),
        "paths_on_map": translated("Each run from the same start. Darker ground is lower."),
        "paths_on_curve": translated("Each step as a dot on the curve."),
        "paths_off_plane": translated(
            "The ground is the true loss on this plane, and the paths themselves leave it. A white "
            "square marks where one seems to climb although its loss does not."
        ),
        "alone_title": translated("Each path alone"),
        "alone_about": translated("With its learning rate."),
        "loss_title": translated("Loss"),
        "loss_about": translated(
            "The whole objective as the runs go on. A triangle on the edge marks where a line "
            "leaves the scale."
        ),
        "surface_title": translated("The surface"),
        "surface_about": translated(
            "Drag it or use the arrow keys to turn it. Where a valley is steep, the height is "
            "compressed, as the scale shows."
        ),
        "sizes_title": translated("The step size each parameter really got"),
        "sizes_about": translated(
            "The distance moved in a step, in your units, as the mean of the last six. Plain "
            "descent follows the slope, while adaptive rules even it out."
        ),
        "held_title": translated("On held-out rows"),
        "held_about": translated(
            "Where the held-out loss rises while the training loss falls, a run overfits."
        ),
        "rates_title": translated("How forgiving each optimizer is"),
        "rates_about": translated(
            "A wide, low trough means that the rate needs little tuning. A cross marks where runs "
            "begin to diverge, a triangle a loss off the scale, and a band the spread over seeds."
        ),
        "rates_of_network": translated(
            "A ring is a run that fell behind and stopped early, so it looks worse than it would "
            "have ended. A cross diverged."
        ),
        "settings_title": translated("The rate and the settings"),
        "settings_about": translated(
            "Darker is better, and a blank cell diverged or was not tried. Where a further setting "
            "varied too, a cell has its best run."
        ),
        "frequency_title": translated("Rare and common features"),
        "frequency_about": translated(
            "How far one more row would move a weight after the first epoch, at each optimizer's "
            "best rate. Plain descent treats all features alike. Adagrad takes long steps on rare "
            "ones, which have few chances to learn."
        ),
        "four_title": translated("What the rate does"),
        "four_about": translated("One optimizer from the same start, for the same budget."),
        "step_title": translated("How one step is made"),
        "step_about": translated(
            "Momentum carries on most of the last step, and adds a step down the gradient. "
            "Nesterov takes that gradient at the point where momentum alone would lead."
        ),
    }


def _charts() -> dict[str, str]:
    return {
        "loss": translated("loss"),
        "loss_above": translated("loss above {floor}"),
        "marker_of_line": translated("{line}, {marker}"),
        "download": translated("Download as PNG"),
        "zoom": translated("Zoom"),
        "pan": translated("Pan"),
        "reset_view": translated("Reset the view"),
        "tap_to_turn": translated("Tap to turn it"),
        "surface_keys": translated("The surface. Arrow keys turn it."),
    }


def _playground() -> dict[str, str]:
    return {
        "try_it": translated("Try it"),
        "how_to_try": translated(
            "Click the map to start there, or drag the white dot. Choose an optimizer to move its "
            "rate and settings."
        ),
        "beyond_bounds": translated("What lies beyond the bounds is blank."),
        "fewer_steps": translated("These runs take {count} of the race's {raced} steps."),
        "fewer_epochs": translated("These runs take {count} of the race's {raced} epochs."),
        "fewer_rows": translated("These runs use {count} of the {rows} rows."),
        "map_keys": translated("The map. Arrow keys move the start, and + and - zoom."),
        "zoom_in": translated("Zoom in"),
        "zoom_out": translated("Zoom out"),
        "whole_path": translated("Show the whole path"),
        "show_runner": translated("Show {label}"),
        "runner_loss": translated("rate {rate}, loss {loss}"),
        "runner_diverged": translated("rate {rate}, diverged"),
        "runner_unbounded": translated("rate {rate}, unbounded"),
        "rate": translated("rate"),
        "noise": translated("noise"),
        "steps": translated("steps"),
        "epochs": translated("epochs"),
        "as_a_number": translated("{label}, as a number"),
        "same_rate": translated("all at this rate"),
        "start": translated("Start"),
        "reset": translated("Reset"),
    }


def _steps() -> dict[str, str]:
    return {
        "to_the_start": translated("To the start"),
        "step_back": translated("One step back"),
        "step_forth": translated("One step ▶"),
        "steps_shown": translated("Steps shown"),
        "step_of": translated("step {count} of {budget}"),
        "position": translated("position"),
        "gradient": translated("gradient"),
        "step_taken": translated("step taken"),
        "new_position": translated("new position"),
        "rule_in_symbols": translated("{label}:  {symbols}."),
        "arrows": translated(
            "The red arrow points down the gradient, and the black one is the step."
        ),
        "ended_early": translated("It ended at step {count}, since its gradient was not finite."),
        "exact_gradient": translated("Its gradient is exact, so the noise does not reach it."),
        "scaled_units": translated("These numbers are in the scaled units of training."),
    }


def _play() -> dict[str, str]:
    return {
        "formula": translated("Formula"),
        "draw": translated("Draw"),
        "or_table": translated("or a table"),
        "target_or_formula": translated("Its target, or a formula to fit"),
        "table_in_use": translated("now the table {file}"),
        "race_rates": translated("Race the rates"),
        "check_runs": translated("Check these runs"),
        "save_page": translated("Save a page"),
        "last_race": translated("The last race"),
        "working": translated("Working…"),
        "no_server": translated("The server does not answer. Start `gradrace play` again."),
        "unreadable": translated("{file} could not be read."),
        "runs_changed": translated("The runs changed during the check. Check them again."),
        "damaged_address": translated("The address is damaged, so this is the first problem."),
        "table_missing": translated(
            "An address holds no table, so this is the first problem. Open {file} again."
        ),
    }
