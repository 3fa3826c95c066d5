"""Settings declared as class attributes, checked when given and traced when used."""

import copy
import numbers
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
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
    # The settings that textbooks also know by another name, by that name.
    _other_names: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __init__(self, **settings: object) -> None:
        for key, value in settings.items():
            setattr(self, key, self._checked(key, value))

    @classmethod
    def defaults(cls) -> dict[str, Setting]:
        """Returns the settings with their defaults, the class's own before inherited ones."""
        return {key: getattr(cls, key) for key in cls._keys()}

    @classmethod
    @lru_cache(maxsize=256)
    def _keys(cls) -> list[str]:
        keys = (key for base in cls.__mro__ for key in vars(base))
        public = [key for key in keys if key[0] != "_" and key != "name"]
        return [key for key in public if isinstance(getattr(cls, key), numbers.Real | str)]

    @classmethod
    def setting_named(cls, name: str) -> str:
        """Returns the setting that this name stands for, which is mostly the name itself."""
        return name if name in cls._keys() else cls._other_names.get(name, name)

    def _renamed(self, given: Mapping[str, object]) -> Iterable[tuple[str, object]]:
        """Yields the given values under their settings' own names."""
        for name, value in given.items():
            if (key := self.setting_named(name)) != name and key in given:
                raise InputError(
                    "{owner}'s {name} is another name for {key}. Give only one of them.",
                    owner=self.name,
                    name=name,
                    key=key,
                )
            yield key, value

    def settings(self) -> dict[str, Setting]:
        return {key: getattr(self, key) for key in self.defaults()}

    def setting_values(self) -> Any:
        """Returns a value that changes whenever a setting does. It is cheap to get and compare."""
        return self._reader()(self)

    @classmethod
    @lru_cache(maxsize=256)
    def _reader(cls) -> Callable[[Any], Any]:
        return attrgetter("name", *cls._keys())

    def changed_settings(self) -> dict[str, Setting]:
        defaults = self.defaults()
        return {key: value for key, value in self.settings().items() if value != defaults[key]}

    def numeric_settings(self, prefix: str) -> dict[str, float]:
        """Returns the settings that compiled code reads at run time, by their inputs' names."""
        return {
            f"{prefix}.{key}": float(value)
            for key, value in self.settings().items()
            if not isinstance(value, bool | str)
        }

    def traced(self, prefix: str) -> Self:
        """Returns a copy whose numeric settings record what is done to them."""
        twin = copy.copy(self)
        for name, value in self.numeric_settings(prefix).items():
            setattr(twin, name.removeprefix(f"{prefix}."), variable(name, known=value))
        return twin

    def _checked(self, key: str, value: Any) -> Setting:
        """Returns the value in the type of the setting's default, if it is allowed."""
        defaults = self.defaults()
        if key not in defaults:
            hint = suggest(key, defaults)
            raise InputError(
                "{owner} has no setting {key!r}. {hint}", owner=self.name, key=key, hint=hint
            )
        name = say("{owner}'s {key}", owner=self.name, key=key)
        if isinstance(defaults[key], bool):
            return _to_truth(name, value)
        if isinstance(defaults[key], str):
            return _to_word(name, value, self.choices.get(key))
        number = to_number(name, value)
        for limit in self._ranges(key):
            limit.check(name, number)
        return number

    def _ranges(self, key: str) -> list[Range]:
        """Returns the ranges that the setting is annotated with, in this class and its bases."""
        annotations = (getattr(base, "__annotations__", {}).get(key) for base in type(self).__mro__)
        extras = (extra for each in annotations for extra in getattr(each, "__metadata__", ()))
        return [extra for extra in extras if isinstance(extra, Range)]


def _to_truth(name: str, value: object) -> bool:
    if str(value).lower() not in _TRUTH:
        raise InputError("{name} must be true or false, not {value!r}.", name=name, value=value)
    return _TRUTH[str(value).lower()]


def _to_word(name: str, value: object, choices: tuple[str, ...] | None) -> str:
    if choices is not None and value not in choices:
        raise InputError(
            "{name} must be {choices:or}, not {value!r}.",
            name=name,
            choices=choices,
            value=value,
        )
    return str(value)
