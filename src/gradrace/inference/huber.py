"""Huber's threshold."""

# Huber's threshold in standard deviations, and the median of a normal variable's size.
HUBER_THRESHOLD, NORMAL_MEDIAN = 1.345, 0.6744897501960817
