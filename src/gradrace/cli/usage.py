"""Finds and words mistakes in a command's arguments. Typer's own errors are only in English."""

from copy import copy
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from gradrace.base.errors import InputError, did_you_mean
from gradrace.base.language import ENGLISH, language
from gradrace.base.messages import say
from gradrace.facts.fact import paragraph


class TranslatedCommand(TyperCommand):
    """A command whose errors of usage are in the present language."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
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
