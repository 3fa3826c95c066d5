"""Settings declared as class attributes, checked when given and traced when used."""

import copy
import numbers
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.tracing.value import variable

Setting: TypeAlias = bool | float | str

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


NonNegative = Annotated[float, Range(0.0)]
Positive = Annotated[float, Range(1e-300)]
Count = Annotated[float, Range(1.0, whole=True)]
Share = Annotated[float, Range(0.0, 1.0)]
Decay = Annotated[float, Range(0.0, 1.0, high_allowed=False)]


class Configurable:
    """Every public class attribute that is a number, a truth value or a word is a setting."""

    name: ClassVar[str]
    choices: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __init__(self, **settings: object) -> None:
        for key, value in settings.items():
            setattr(self, key, self._checked(key, value))

    @classmethod
    def defaults(cls) -> dict[str, Setting]:
        """The settings with their defaults, the class's own before those it inherits."""
        return {key: getattr(cls, key) for key in cls._keys()}

    @classmethod
    @lru_cache(maxsize=256)
    def _keys(cls) -> list[str]:
        keys = (key for base in cls.__mro__ for key in vars(base))
        public = [key for key in keys if key[0] != "_" and key != "name"]
        return [key for key in public if isinstance(getattr(cls, key), numbers.Real | str)]

    def settings(self) -> dict[str, Setting]:
        return {key: getattr(self, key) for key in self.defaults()}

    def setting_values(self) -> Any:
        """Quickly, to tell whether any has changed."""
        return self._reader()(self)

    @classmethod
    @lru_cache(maxsize=256)
    def _reader(cls) -> Callable[[Any], Any]:
        return attrgetter("name", *cls._keys())

    def changed_settings(self) -> dict[str, Setting]:
        defaults = self.defaults()
        return {key: value for key, value in self.settings().items() if value != defaults[key]}

    def numeric_settings(self, prefix: str) -> dict[str, float]:
        """The settings that compiled code reads at run time, by their input names."""
        return {
            f"{prefix}.{key}": float(value)
            for key, value in self.settings().items()
            if not isinstance(value, bool | str)
        }

    def traced(self, prefix: str) -> Self:
        """A copy whose numeric settings record what is done to them."""
        twin = copy.copy(self)
        for name, value in self.numeric_settings(prefix).items():
            setattr(twin, name.removeprefix(f"{prefix}."), variable(name, known=value))
        return twin

    def _checked(self, key: str, value: Any) -> Setting:
        if key not in (defaults := self.defaults()):
            raise InputError(f"{self.name} has no setting {key!r}. {suggest(key, defaults)}")
        title, default = f"{self.name}'s {key}", defaults[key]
        if isinstance(default, bool):
            if str(value).lower() not in _TRUTH:
                raise InputError(f"{title} must be true or false, not {value!r}.")
            return _TRUTH[str(value).lower()]
        if isinstance(default, str):
            if key in self.choices and value not in self.choices[key]:
                raise InputError(
                    f"{title} must be {' or '.join(self.choices[key])}, not {value!r}."
                )
            return str(value)
        number = to_number(title, value)
        for base in type(self).__mro__:
            annotation = getattr(base, "__annotations__", {}).get(key)
            for limit in getattr(annotation, "__metadata__", ()):
                if isinstance(limit, Range):
                    limit.check(title, number)
        return number
