"""Prints a rule's element program as a Triton kernel over the table of `kernels.tensors`.

The kernel reads one array of words: the coefficients as float64, then the table, in which each row
begins with the tensor's first block. `owners` holds each block's row.
"""

import math

from gradrace.kernels.maths import C_NAMES
from gradrace.kernels.tensors import HALF_PRECISIONS, MASTER
from gradrace.tracing.program import Program

BLOCK = 1024

_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    **{op: f"libdevice.{name}({{all}})" for op, name in {**C_NAMES, "log1p": "log1p"}.items()},
    **{op: f"tl.{op}({{all}})" for op in ("abs", "where", "floor", "ceil", "exp", "log", "sqrt")},
    **{op: f"tl.{op}({{all}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "not": "~{0}",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
}
# In float32, Triton's plain forms are approximations.
_ROUNDED_FORMS = {"divide": "tl.div_rn({all})", "sqrt": "tl.sqrt_rn({all})"}
_WIDEN = {
    "float16": "{0}.to(tl.float32)",
    "bfloat16": "({0}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)",
}
# bfloat16 is rounded by hand because Triton's interpreter truncates, and could not check a cast.
_BITS = "{0}.to(tl.uint32, bitcast=True)"
_ROUNDED = f"({_BITS} + 0x7FFF + (({_BITS} >> 16) & 1)) >> 16"
_NARROW = {
    "float16": "{0}.to(tl.float16)",
    "bfloat16": f"tl.where({{0}} == {{0}}, {_ROUNDED}, 0x7FC0).to(tl.uint16)",
}


def triton_source(
    element: Program, precision: str, names: tuple[str, ...], coefficients: tuple[str, ...]
) -> str:
    """Returns a module's source that defines `kernel`. No name or text from the rule is in it."""
    real = "tl.float64" if precision == "float64" else "tl.float32"
    stored = "tl.uint16" if precision == "bfloat16" else f"tl.{precision}"
    kinds = [stored if name in ("param", "grad") else real for name in names]
    lines = [
        "block = tl.program_id(0).to(tl.int64)",
        f"row = words + {len(coefficients)} + tl.load(owners + block) * {len(names) + 2}",
        f"first = (block - tl.load(row)) * {BLOCK}",
        "left = tl.load(row + 1) - first",
        f"at = tl.arange(0, {BLOCK})",
        *(
            f"c{at} = tl.load(words + {at}).to(tl.float64, bitcast=True).to({real})"
            for at in range(len(coefficients))
        ),
        *(
            f"a{at} = tl.load(row + {at + 2}).to(tl.pointer_type({kind})) + first"
            for at, kind in enumerate(kinds)
        ),
        "if ALIGNED:",
        *(f"    a{at} = tl.multiple_of(a{at}, 16)" for at in range(len(names))),
    ]
    # A mask of unknown length would keep the loads from being vectorised.
    for test, mask in ((f"if left >= {BLOCK}:", "None"), ("else:", "at < left")):
        body = _block(element, precision, real, names, coefficients, mask)
        lines += [test, *(f"    {line}" for line in body)]
    return (
        "import triton.language as tl\n"
        "from triton.language.extra import libdevice\n"
        "def kernel(words, owners, ALIGNED: tl.constexpr):\n"
    ) + "".join(f"    {line}\n" for line in lines)


def _block(
    element: Program,
    precision: str,
    real: str,
    names: tuple[str, ...],
    coefficients: tuple[str, ...],
    mask: str,
) -> list[str]:
    lines: list[str] = []
    forms = _FORMS if precision == "float64" else _FORMS | _ROUNDED_FORMS

    def let(expression: str) -> str:
        name = f"v{len(lines)}"
        lines.append(f"{name} = {expression}")
        return name

    def constant(number: float) -> str:
        text = repr(number) if math.isfinite(number) else f"float('{number}')"
        return let(f"tl.full((), {text}, {real})")

    values = {name: let(f"tl.load(a{at} + at, {mask})") for at, name in enumerate(names)}
    values |= {name: f"c{at}" for at, name in enumerate(coefficients)}
    if precision in HALF_PRECISIONS:
        widen, narrow = _WIDEN[precision].format, _NARROW[precision].format
        param, master = let(widen(values["param"])), values[MASTER]
        values["grad"] = let(widen(values["grad"]))
        values["param"] = let(f"tl.where({widen(narrow(master))} == {param}, {master}, {param})")
    results = element.run(
        values, lambda op, *args: let(forms[op].format(*args, all=", ".join(args))), constant
    )
    if precision in HALF_PRECISIONS and "param" in results:
        results |= {MASTER: results["param"], "param": narrow(results["param"])}
    return lines + [
        f"tl.store(a{names.index(name)} + at, {result}, {mask})" for name, result in results.items()
    ]
