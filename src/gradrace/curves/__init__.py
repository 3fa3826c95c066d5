"""Fits a formula to rows by least squares, with no need for a start.

`starts` draws starting values, and `search` follows the best of them by `levenberg_marquardt`.
`second_look` searches again where the residuals hold more than noise, which `leftovers` and
`scans` find, and `aiming` turns into starts. `waves` reads the formula for them.
`solution` finishes the best fit, and has `checks` judge it. `robust` does the same for Huber's
loss, and `origin` for a column that lies far from 0. `piecewise` places the breakpoints that
`thresholds` reads from the formula, and `widths` bounds the widths of Voigt profiles.
`grouped` has the curve and the block algebra of `A[run]`, and `sharing` its search. `side_by_side`
searches many small groups at once, whose rows `stack` lays out.
"""
