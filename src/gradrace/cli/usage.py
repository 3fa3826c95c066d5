"""Finds and words mistakes in a command's arguments. Typer's own errors are only in English."""

from copy import copy
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from gradrace.base.errors import InputError, did_you_mean
from gradrace.base.language import ENGLISH, language
from gradrace.base.messages import say
from gradrace.facts.fact import paragraph


def _pass_text_through(parameter: Any) -> None:
    """Spares a parameter of plain text Typer's check, which loads Pydantic for a tenth of a second.

    A Typer that describes its types in another way is left to check it.
    """
    annotation = getattr(getattr(parameter, "type_descriptor", None), "annotation", None)
    if (
        annotation not in (str, list[str])
        or parameter.callback
        or "process_value" in vars(parameter)
    ):
        return
    check = parameter.process_value

    def process_value(ctx: Any, value: Any) -> Any:
        if parameter.required and value is None:
            return check(ctx, value)
        return list(value) if isinstance(value, tuple) else value

    parameter.process_value = process_value


class _WithPlainHelp:
    """Makes an absent --help False, since Typer would load Pydantic to check a None."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.default = False
        return option


class Program(_WithPlainHelp, TyperGroup):
    """The group of all commands."""


class TranslatedCommand(_WithPlainHelp, TyperCommand):
    """A command whose errors of usage are in the present language."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.params:
            _pass_text_through(parameter)
        try:
            # The parser empties the list that it is given.
            rest = super().parse_args(ctx, list(args))
        except typer.TyperException as error:
            if language() == ENGLISH:
                raise
            see_help = say("`{command} -h` shows its usage.", command=ctx.command_path)
            raise InputError(paragraph([*self._described(error), see_help])) from None
        self._refuse_second_values(ctx, args)
        return rest

    def _refuse_second_values(self, ctx: Any, args: list[str]) -> None:
        """Refuses two values for an option that takes one, of which Typer would keep the last."""
        parser = self.make_parser(ctx)
        options = [each for each in self.params if isinstance(each, TyperOption)]
        singles = [copy(each) for each in options if not (each.multiple or each.is_flag)]
        for option in singles:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for option in singles:
            if len(values := list(dict.fromkeys(given.get(option.name, ())))) > 1:
                raise InputError(
                    "{flag} can be given only once, but it has the values {values:quoted}.",
                    flag=min(option.opts, key=len),
                    values=values,
                )

    def _described(self, error: Exception) -> list[str]:
        """Returns sentences on the mistake. Typer exports few of its errors, so fields tell."""
        if flag := getattr(error, "option_name", None):
            flags = [name for parameter in self.params for name in parameter.opts]
            if flag in flags:
                return [say("{flag} lacks its value, or has one but takes none.", flag=flag)]
            hint = did_you_mean(flag, flags)
            return [say("there is no option {flag}.", flag=flag), *filter(None, [hint])]
        if isinstance(error, typer.BadParameter) and error.param:
            return [say("{name} is missing or not valid.", name=error.param.opts[0])]
        return [say("there are too many arguments. Put a formula in quotes.")]
