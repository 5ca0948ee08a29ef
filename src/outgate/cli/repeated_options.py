"""Refuses an option that takes one value and is given two. Click would silently keep the last."""

from typing import TYPE_CHECKING, Any

from typer.core import TyperCommand, TyperOption

from outgate.base.errors import OutgateError

if TYPE_CHECKING:
    from typer._click import Context

_FIXES = {"--workspace": "keep one, and share each other directory with --rw"}


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: "Context", args: list[str]) -> list[str]:
        for option, values in self._single_values(ctx, args):
            if len(set(values)) < 2:
                continue
            flag = max(option.opts, key=len)
            if option.secondary_opts:
                raise OutgateError(f"{flag} and {option.secondary_opts[0]} disagree; keep one of them.")
            # The values are not quoted, as one may be a token.
            raise OutgateError(
                f"{flag} takes one value, but was given different ones; {_FIXES.get(flag, 'keep one')}."
            )
        return super().parse_args(ctx, args)

    def _single_values(self, ctx: "Context", args: list[str]) -> list[tuple[TyperOption, list[Any]]]:
        """Return each option that is not repeatable, with all the values that the arguments give it."""
        options = [
            each
            for each in self.params
            if isinstance(each, TyperOption) and not (each.multiple or each.count)
        ]
        parser = self.make_parser(ctx)
        for option in options:
            if option.is_flag:
                parser.add_option(option, option.opts, option.name, "append_const", const=True)
                parser.add_option(option, option.secondary_opts, option.name, "append_const", const=False)
            else:
                parser.add_option(option, option.opts, option.name, "append", option.nargs)
        given = parser.parse_args(list(args))[0]
        return [(option, given.get(option.name or "", [])) for option in options]
