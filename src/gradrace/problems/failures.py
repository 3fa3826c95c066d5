"""Exceptions from a user's function: which mark the edge of its domain, and where they arose."""

import dis
import re
import traceback

# How `math` words it, before and since Python 3.14, and how a NaN is refused.
_OUT_OF_DOMAIN = re.compile(r"math domain|^expected a .*(input|number)|\bnans?\b|\binfs?\b", re.I)
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_domain_error(error: Exception) -> bool:
    """Arithmetic failed, or some code chose to refuse the point.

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


def place_of(error: Exception) -> str:
    """The last line that ran in the function's own file, rather than one inside a library."""
    _, *frames = ((own.f_code, line) for own, line in traceback.walk_tb(error.__traceback__))
    for code, line in reversed(frames):
        if code.co_filename == frames[0][0].co_filename:
            return f"at line {line} of {code.co_filename}"
    return "in compiled code"
