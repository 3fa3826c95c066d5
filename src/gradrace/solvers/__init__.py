"""Finds optima by Newton's method and by L-BFGS. Judging what they find is left to `diagnosis`.

| for | module | method |
|---|---|---|
| a linear model's optimum | `optimum` | Newton, with steps from `newton` or, under L1, `lasso` |
| a linear model at many penalties | `lbfgs` | L-BFGS on all of them at once |
| `newton` and `lbfgs` in a race | `yardsticks` | the textbook methods, with no safeguards |
| a function's critical points | `critical_points` | Newton, from many points at once |
| a Python function's minimum | `quasi_newton` | L-BFGS-B, in each variable's own scale |
| the last steps to that minimum | `quadratic_model` | Newton, on finite differences |
| a bottom with no useful Hessian | `ellipsoids` | searches on and within an ellipsoid |

There are two Newton steps. `spectra` has the one for a dense Hessian that may be indefinite, which
`yardsticks`, `critical_points` and `quadratic_model` share. They differ only in which steps they
accept. `newton` has the one for a linear model, whose Hessian is never indefinite and is often too
large to form.

There are two L-BFGS drivers, both in `lbfgs`. One calls SciPy, and serves every single function.
The other is needed because SciPy takes no preconditioner, and cannot share one pass over the rows
between several penalties.

Levenberg-Marquardt is in `curves`, since it works on that package's compiled QR factors.
SciPy is imported only inside functions, because importing it would slow the start of every command.
"""
