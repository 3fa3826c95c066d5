"""gradrace's linear models as scikit-learn estimators."""

from gradrace.sklearn.estimators import GDClassifier, GDRegressor

__all__ = ["GDClassifier", "GDRegressor"]
