"""Two scikit-learn classifiers. They need the `sklearn` extra."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxordinal.api.matrices import Slopes, Solve, fit_sparse, predict_matrix
from jaxordinal.api.paths import path_of
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.table_to_record import Read, fitted, prepared
from jaxordinal.errors import DataError, check_choice, check_count, listing, warn
from jaxordinal.frames.options import Options
from jaxordinal.frames.tables.columns import Labels, read_labels
from jaxordinal.frames.tables.labels import as_numbers, lookalikes
from jaxordinal.frames.tables.spelling import check_spelling
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.cross_validation import SCORES, Fold, dealt_folds
from jaxordinal.model.penalties import ElasticNet, Ridge


class OrdinalRegression(ClassifierMixin, BaseEstimator):
    """Ordinal regression on numeric features, dense or sparse, for pipelines and searches.

    Args:
        alpha: the penalty on the slopes as they are: 1 / C of scikit-learn's logistic regression,
            with the same default. 0 gives maximum likelihood.
        l1_ratio: the lasso's share of both penalties, as in `jo.ElasticNet`. 0 is a ridge.
        alpha_differences: the penalty that shrinks cutpoint-specific slopes towards each other.
        standardize: penalise slopes per standard deviation, so that features need no scaling.
        levels: the classes, lowest first. Needed unless that is their sorted order.
        nonparallel: True, or the features with cutpoint-specific slopes, by name or position.
        family, link, thresholds, valid_on: as in `jo.fit`.

    Attributes:
        classes_: sorted, as scikit-learn's metrics expect. The columns of `predict_proba` follow it.
        levels_: the classes in the model's order.
        thresholds_: (K - 1,).
        coef_: (p,), or (K - 1, p) if any slope is cutpoint-specific.
        fit_: the `Fit`, without its rows, for `summary` and `check_validity`. The shared slopes of a wide sparse
            matrix are only in `coef_`.

    >>> OrdinalRegression().fit([[0], [1], [2], [3], [4], [5]], [1, 1, 2, 2, 3, 3]).predict([[0], [5]]).tolist()
    [1, 3]
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        alpha_differences: float = 0.0,
        standardize: bool = False,
        levels: Sequence[Any] | None = None,
        nonparallel: bool | Sequence[int | str] = False,
        family: str = "cumulative",
        link: str = "logit",
        thresholds: str = "flexible",
        valid_on: Any = None,
    ) -> None:
        self.alpha, self.l1_ratio, self.alpha_differences, self.levels = alpha, l1_ratio, alpha_differences, levels
        self.nonparallel, self.family, self.link = nonparallel, family, link
        self.thresholds, self.valid_on, self.standardize = thresholds, valid_on, standardize

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "OrdinalRegression":
        """`sample_weight` holds frequencies, and a row of weight 0 is absent."""
        return self._fit(X, y, sample_weight, fitted)

    def _penalty(self) -> Ridge | ElasticNet:
        if not ElasticNet(l1_ratio=self.l1_ratio).checked().l1_ratio:
            return Ridge(self.alpha, self.alpha_differences, self.standardize)
        return ElasticNet(self.alpha, self.l1_ratio, self.alpha_differences, self.standardize)

    def _fit(self, X: Any, y: Any, sample_weight: Any, solve: Solve) -> Self:
        levels = _declared_order(y) if self.levels is None else self.levels
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, order="F")
        if levels is None:
            check_classification_targets(y)
        self.classes_ = np.unique(y)
        levels = levels if self.levels is None else _as_seen(self.levels, self.classes_)
        names = self._names(X.shape[1])
        table = pd.DataFrame() if sparse.issparse(X) else pd.DataFrame(X, columns=names, copy=False)
        response, weights = _unused("y", names), _unused("weight", names)
        table[response], table[weights] = y, _weights(sample_weight, y)
        if table[response][table[weights] != 0].nunique() < 2:
            raise DataError("The rows of non-zero weight hold only one class, or none, but a model needs two.")

        options = {name: getattr(self, name) for name in ("family", "link", "thresholds", "valid_on")}
        options |= {
            "nonparallel": self._varying(names),
            "penalty": self._penalty(),
        }
        if levels is None:
            check_spelling("y", Labels(np.arange(len(self.classes_)), pd.Index(self.classes_.tolist(), object)))
            numbers = as_numbers(pd.Index(self.classes_))
            has_order = not np.isnan(numbers).any()
            levels = (self.classes_[np.argsort(numbers)] if has_order else self.classes_).tolist()
            options |= {} if has_order else self._without_order()
        options |= {"formula": f"{response} ~ .", "levels": levels, "weights": weights, "progress": False}
        varying = np.isin(names, options["nonparallel"]) | (
            options["nonparallel"] is True or options["family"] == "multinomial"
        )
        if options["nonparallel"] is not True:
            options["nonparallel"] = [f"`{name}`" for name in options["nonparallel"]]
        if sparse.issparse(X):
            record, self._slopes = fit_sparse(
                _canonical(X), names, varying, table, Options(**options, covariance="model"), solve
            )
        else:
            record = solve(*prepared(table, {}, Options(**options, covariance="model")))
            self._slopes = Slopes.of(record, varying)

        self.fit_ = Fit(replace(record, data=None, used=None, source=None))
        self.levels_, blueprint, found = np.array(self.fit_.levels), record.schema.blueprint, record.optimum.parameters
        self.thresholds_, self.coef_ = found.thresholds.copy(), self._slopes.shared.copy()
        if varying.any():
            self.coef_ = np.outer(np.ones_like(found.thresholds), self.coef_)
            self.coef_[:, varying] = found.varying.T
        self._columns = blueprint.response.places(self.classes_)
        if (twins := pd.Index(self._columns).duplicated(keep=False)).any():
            raise DataError(
                f"The classes {listing(self.classes_[twins].tolist())} are spellings of one level. Unify them."
            )
        if self.levels is None and record.schema.options.family != "multinomial" and (np.diff(self._columns) < 0).any():
            warn(
                f"The classes are not in sorted order, so pass levels={self.levels_.tolist()!r}. This fit is right, "
                "but VotingClassifier, BaggingClassifier, StackingClassifier and cross_val_predict hand the "
                "estimator only sorted codes, from which nothing else can recover the order."
            )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, classes). It raises `CrossingError` at a row where cutpoint-specific slopes make curves cross."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        return predict_matrix(record_of(self.fit_), self._slopes, _canonical(X))[:, self._columns]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # scikit-learn's checks score it on classes that have no order.
        tags.input_tags.sparse = True
        return tags

    def _names(self, count: int) -> list[str]:
        """Features keep their names if a formula can hold them."""
        names = list(getattr(self, "feature_names_in_", ()))
        if not names or len(set(names)) < len(names) or not all(map(_is_usable, names)):
            names = [f"x{position}" for position in range(count)]
        return names

    def _varying(self, names: list[str]) -> Any:
        """True for all, or else their names."""
        if isinstance(self.nonparallel, bool | np.bool_):
            return True if self.nonparallel else []
        if isinstance(self.nonparallel, Mapping):
            raise DataError("nonparallel must be True or a list of features, not a mapping.")
        known = dict(zip(getattr(self, "feature_names_in_", names), names, strict=True)) | dict(enumerate(names))
        chosen = [self.nonparallel] if np.isscalar(self.nonparallel) else list(self.nonparallel)
        if odd := [feature for feature in chosen if isinstance(feature, bool | np.bool_) or feature not in known]:
            raise DataError(f"nonparallel names {listing(odd)}, which is not the name or the position of a feature.")
        return [known[feature] for feature in chosen]

    def _without_order(self) -> dict[str, Any]:
        """scikit-learn requires a classifier to take any words, and their alphabetical order would mean nothing."""
        if len(self.classes_) == 2 or self.family == "multinomial":
            return {}
        warn(
            f"The order of the classes {listing(self.classes_.tolist())} is unknown, so the multinomial model, which "
            "needs none, is fitted. For an ordinal model pass levels=[lowest, ..., highest]."
        )
        return {name: getattr(Options, name) for name in ("link", "thresholds", "valid_on")} | {
            "family": "multinomial",
            "nonparallel": True,
            "penalty": replace(self._penalty(), differences=0.0),
        }


class OrdinalRegressionCV(OrdinalRegression):
    """`OrdinalRegression` at the best `alpha` of a cross-validated `jo.path`.

    Args:
        l1_ratio: as there, but by default the lasso.
        num_strengths, smallest: as in `jo.path`.
        cv: a number of folds, which keep any `groups` whole; or a splitter, or its splits.
        scoring: "log" or "ranked_probability".
        differences_ratio: `alpha_differences`, as a multiple of `alpha`.
        random_state: the seed of a number of folds.

    Attributes:
        alpha_: the best strength.
        alphas_, cv_scores_: every strength, and its mean score. Lower is better.
    """

    def __init__(
        self,
        *,
        l1_ratio: float = 1.0,
        num_strengths: int = 100,
        smallest: float = 0.01,
        cv: Any = 5,
        scoring: str = "log",
        differences_ratio: float = 0.0,
        standardize: bool = False,
        levels: Sequence[Any] | None = None,
        nonparallel: bool | Sequence[int | str] = False,
        family: str = "cumulative",
        link: str = "logit",
        thresholds: str = "flexible",
        valid_on: Any = None,
        random_state: int = 0,
    ) -> None:
        self.l1_ratio, self.num_strengths, self.smallest, self.cv = l1_ratio, num_strengths, smallest, cv
        self.scoring, self.differences_ratio, self.random_state = scoring, differences_ratio, random_state
        self.nonparallel, self.family, self.link, self.levels = nonparallel, family, link, levels
        self.thresholds, self.valid_on, self.standardize = thresholds, valid_on, standardize

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "OrdinalRegressionCV":
        """`sample_weight` holds frequencies, and a row of weight 0 is absent."""

        check_choice("scoring", self.scoring, SCORES)

        def solve(options: Options, read: Read) -> Record:
            folds = self._folds(read, X, np.ravel(y), _weights(sample_weight, np.ravel(y)), groups)
            found: Any = path_of(options, read, self.num_strengths, self.smallest, folds, self.scoring)
            self.alpha_, self.alphas_, self.cv_scores_ = found.best_strength, found.strengths, np.array(found.cv_scores)
            return record_of(found.best)

        return self._fit(X, y, sample_weight, solve)

    def _penalty(self) -> ElasticNet:
        return ElasticNet(1.0, self.l1_ratio, self.differences_ratio, self.standardize)

    def _folds(self, read: Read, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any) -> list[Fold]:
        check_consistent_length(y, groups)
        if isinstance(self.cv, Integral):
            check_count("cv", self.cv, 2)
            check_count("random_state", self.random_state)
            clusters = (
                None if groups is None else pd.factorize(np.ravel(groups), use_na_sentinel=False)[0][weights != 0]
            )
            generator = np.random.default_rng(self.random_state)
            return dealt_folds(replace(read.rows.in_memory, clusters=clusters), int(self.cv), generator)
        splits = check_cv(self.cv, y, classifier=True).split(X, y, groups)
        folds = [
            Fold(*((np.bincount(np.arange(len(y))[rows], minlength=len(y)) * weights)[weights != 0] for rows in own))
            for own in splits
        ]
        if not (folds := [fold for fold in folds if fold.held_out.any()]):
            raise DataError("cv holds out no row that has weight.")
        return folds


def _declared_order(y: Any) -> list[Any] | None:
    """The levels of an ordered categorical of any library. Converting it to NumPy would lose them."""
    if nw.dependencies.is_pyarrow_chunked_array(y) or hasattr(y, "dictionary"):
        y = y.to_pandas()
    frame = pd.Series(y) if isinstance(y, pd.Categorical | pd.Index) else y
    frame = frame.to_frame() if hasattr(frame, "to_frame") else frame
    if not nw.dependencies.is_into_dataframe(frame) or len((table := Table(frame)).names) != 1:
        return None
    labels = read_labels(table, table.names[0])
    return labels.levels.tolist() if labels.ordered else None


def _as_seen(levels: Any, classes: np.ndarray) -> Any:
    """`levels` in the spelling of `classes`, which a wrapper may have replaced by their sorted positions.

    Nothing tells an estimator that it is inside a wrapper. So small whole numbers may be the levels
    themselves or their codes, and every reading of them must put the classes in the same order.
    """
    if classes.dtype.kind not in "iuf" or np.ndim(levels) != 1 or not np.isin(classes, np.arange(len(levels))).all():
        return levels
    matches = lookalikes(pd.Index(classes), pd.Index(list(levels)))
    if all(matches) and classes.dtype.kind == "f":  # A wrapper's codes are integers.
        return levels
    ranks, codes = np.argsort(levels, kind="stable"), classes.astype(int)
    order = np.argsort(ranks[codes])
    literal_order = np.argsort([match[0] for match in matches]) if all(matches) else order
    if (literal_order != order).any() or not _holds_whichever_is_absent(codes[order], ranks):
        raise DataError(
            f"y holds {listing(classes.tolist())}, which may be the codes that scikit-learn's wrappers make. levels "
            f"lists {listing(list(levels), 12)}, and it is unknown which is absent or which each code stands for, so "
            "the order is unknown. List only the classes that occur, as numbers if they are, and use stratified folds."
        )
    return levels if all(matches) else np.argsort(ranks).tolist()


def _holds_whichever_is_absent(codes: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether `codes` are lowest first under every reading. `ranks` are the places in `levels` of the sorted levels.

    A wrapper numbers only the classes that it saw. So code c stands for the sorted level c + d, where
    d counts the absent levels before it, and a larger code has at least as large a d.
    """
    n_shifts = len(ranks) - codes.max()
    for low, high in pairwise(codes):
        lows, highs = ranks[low : low + n_shifts], ranks[high : high + n_shifts]
        in_order = np.maximum.accumulate(lows) < highs if low < high else lows < np.minimum.accumulate(highs)
        if not in_order.all():
            return False
    return True


def _is_usable(name: str) -> bool:
    return name == name.strip() and name.isprintable() and not {"`", "\\"} & set(name) and any(map(str.isalpha, name))


def _unused(name: str, names: list[str]) -> str:
    return _unused(f"{name}_", names) if name in names else name


def _canonical(X: Any) -> Any:
    """A sparse matrix as a CSR array without repeated entries. The caller's is not changed."""
    if not sparse.issparse(X):
        return X
    matrix = sparse.csr_array(X, copy=not X.has_canonical_format)
    matrix.sum_duplicates()
    return matrix


def _weights(sample_weight: Any, y: np.ndarray) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        return np.full(len(y), 1.0 if sample_weight is None else sample_weight, float)
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.ndim != 1:
        raise DataError(f"sample_weight must have one number for each row, not shape {weights.shape}.")
    check_consistent_length(weights, y)
    return weights
