"""Tells an exception that marks the edge of a function's domain from one that is a bug."""

import dis
import re
import traceback

from gradrace.facts.fact import Fact
from gradrace.facts.minimizing import RaisedAtLine, RaisedInCompiledCode

# How `math` words it, before and since Python 3.14, and how a NaN is refused.
_OUT_OF_DOMAIN = re.compile(r"math domain|^expected a .*(input|number)|\bnans?\b|\binfs?\b", re.I)
_RAISE = dis.opmap["RAISE_VARARGS"]

# A file and a line in it, or None for compiled code.
Place = tuple[str, int] | None


def is_domain_error(error: Exception) -> bool:
    """Returns whether arithmetic failed, or some code chose to refuse the point.

    A ValueError from any other built-in operation, such as on unequal shapes, is a bug.
    """
    if isinstance(error, ArithmeticError) or _OUT_OF_DOMAIN.search(str(error)):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    code = last.tb_frame.f_code
    # Cython's frames have no instructions to look at.
    return code.co_filename.endswith(".pyx") or code.co_code[last.tb_lasti] == _RAISE


def place_of(error: Exception) -> Place:
    """Returns the last line that ran in the function's own file, rather than one in a library."""
    frames = traceback.walk_tb(error.__traceback__)
    # The first frame is the one that called the function.
    _, *places = ((frame.f_code.co_filename, line) for frame, line in frames)
    in_own_file = [(file, line) for file, line in places if file == places[0][0]]
    return in_own_file[-1] if in_own_file else None


def described(error: Exception, place: Place) -> Fact:
    if place is None:
        return RaisedInCompiledCode(error=repr(error))
    file, line = place
    return RaisedAtLine(error=repr(error), line=line, file=file)
