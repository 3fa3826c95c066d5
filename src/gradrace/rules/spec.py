"""The `name:key=value:key=value` form in which users name optimizers and schedules."""

from gradrace.results.errors import InputError


def parse_spec(spec: str) -> tuple[str, dict[str, object]]:
    name, *pairs = spec.split(":")
    settings: dict[str, object] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise InputError(f"in {spec!r}, write each setting as key=value, as in adam:beta1=0.8.")
        if key in settings:
            raise InputError(f"{spec!r} sets {key} twice.")
        settings[key] = value
    return name.strip(), settings
