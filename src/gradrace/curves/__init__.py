"""CurveFits a formula to rows by least squares, from no start."""
