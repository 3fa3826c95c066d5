"""The statistics that linear models and curves share: robust scales and covariances."""
