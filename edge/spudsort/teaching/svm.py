"""Fit a taught head to labelled tubers.

The head is a support vector machine that fits a correction to the networks' defect margin, near the inspections for
which that margin was wrong or small. Far from those, the networks' margin applies, as fifty tubers per class are too
few to override it. With only good examples, a novelty score is added to the networks' margin.
"""

import math
from dataclasses import replace

import numpy as np

from spudsort.arrays import Array
from spudsort.inference.taught_head import COLOUR_FEATURE_COUNT, LOG_ODDS_PER_SCORE, TaughtHead, compute_rbf_kernel
from spudsort.teaching.training_set import TrainingSet

MAX_SUPPORT_VECTORS = 256  # inspections that a head stores; all of them contribute to the fit
SCALED_FEATURE_VARIANCE = 0.8  # summed over the features: a larger value gives a narrower kernel
COLOUR_FEATURE_WEIGHT = 1.5  # relative to one of the inspector's features
NETWORK_MARGIN_WEIGHT = 0.5  # in the head's defect margin
L2_PENALTY = 0.1  # relative to a weight of 1 per tuber
BIAS_VARIANCE = 0.3  # the prior variance of the bias, relative to 1 for the kernel
MISLABEL_MARGIN = 2.0  # an example that is misclassified by more log-odds than this is excluded from training
OUTLIER_Z_SCORE = 4.5  # the same limit in robust standard deviations, where there are only good examples
PER_DEFECT_LOSS_FRACTION = 0.002  # of good tubers, that may exceed each defect's threshold
TAIL_FRACTION = 0.25  # the upper part of a distribution that is modelled as exponential


def fit_taught_head(training_set: TrainingSet, loss_fraction: float | None) -> TaughtHead:
    """Fit a head that rejects `loss_fraction` of the good tubers. With None, both classes have equal weight."""
    has_rejects = training_set.is_reject.any()
    scores = _compute_out_of_fold_scores(training_set, training_set.inspections.defect_margins)
    if has_rejects and training_set.is_rotating.any():
        scores = _compute_out_of_fold_scores(training_set, scores @ _compute_standardizing_weights(scores))
    if has_rejects:
        component_weights = np.array([NETWORK_MARGIN_WEIGHT, LOG_ODDS_PER_SCORE, 0])
    else:
        component_weights = _compute_standardizing_weights(scores)
    defect_margins = scores @ component_weights
    is_inlier = ~find_mislabelled(training_set, training_set.pool_inspections(defect_margins))
    inlier_counts = (
        len(set(training_set.tuber_ids[is_inlier & (training_set.is_reject == label)]))
        for label in set(training_set.is_reject)
    )
    if all(inlier_count >= 3 for inlier_count in inlier_counts):
        defect_margins = defect_margins[is_inlier[training_set.example_indices]]
        training_set = training_set[is_inlier]

    def estimate_threshold(values: Array, exceeding_fraction: float) -> float:
        """Return the value that `exceeding_fraction` of the good tubers exceed."""
        is_good = ~training_set.is_reject
        pooled_values = training_set.pool_inspections(values)
        return _estimate_upper_quantile(pooled_values[is_good], training_set.weights[is_good], exceeding_fraction)

    per_defect_fraction = min(PER_DEFECT_LOSS_FRACTION, (loss_fraction or 1) / 4)
    defect_thresholds = np.array(
        [estimate_threshold(log_odds, per_defect_fraction) for log_odds in training_set.inspections.log_odds.T]
    )
    threshold = 0 if loss_fraction is None else estimate_threshold(defect_margins, loss_fraction)
    return replace(
        _fit_components(training_set, defect_margins),
        component_weights=np.r_[component_weights, -threshold],
        defect_thresholds=np.maximum(defect_thresholds, 0),
    )


def find_mislabelled(training_set: TrainingSet, defect_margins: Array, min_error: float = MISLABEL_MARGIN) -> Array:
    """Return a mask of the examples whose out-of-fold `defect_margins` contradict their label by over `min_error`.

    If `training_set` has only good examples, the mask selects the outliers instead.
    """
    if training_set.is_reject.any():
        return np.where(training_set.is_reject, -defect_margins, defect_margins) > min_error
    deviations = defect_margins - np.median(defect_margins)
    return deviations > OUTLIER_Z_SCORE * 1.48 * np.median(np.abs(deviations)) + 1e-6


def _compute_out_of_fold_scores(training_set: TrainingSet, initial_margins: Array) -> Array:
    """Return each inspection's component scores, from a head that was fitted without that inspection's fold."""
    scores = np.zeros((len(initial_margins), 3))
    for is_held_out in training_set.iter_folds():
        inspection_mask = is_held_out[training_set.example_indices]
        head = _fit_components(training_set[~is_held_out], initial_margins[~inspection_mask])
        scores[inspection_mask] = head.compute_component_scores(training_set.inspections[inspection_mask])[0]
    return scores


def _compute_standardizing_weights(component_scores: Array) -> Array:
    return 1 / np.maximum(component_scores.std(axis=0), 0.01)


def _fit_components(training_set: TrainingSet, initial_margins: Array) -> TaughtHead:
    """Fit a head's kernel coefficients, and leave its component weights and defect thresholds unset.

    `initial_margins` selects the inspection that shows a rotating reject's defect.
    """
    example_indices = training_set.example_indices
    is_reject = training_set.is_reject[example_indices]
    uniform_weights = 1 / np.bincount(example_indices)[example_indices]
    pooling_weights = np.where(is_reject, training_set.compute_pooling_weights(initial_margins), uniform_weights)
    is_used = pooling_weights > 0
    inspections = training_set.inspections[is_used]
    is_reject = is_reject[is_used]
    defect_labels = training_set.defect_labels[example_indices[is_used]]
    weights = (pooling_weights * training_set.weights[example_indices])[is_used]
    class_totals = np.where(is_reject, weights[is_reject].sum(), weights[~is_reject].sum())
    weights *= weights.sum() / len(set(is_reject)) / class_totals

    feature_mean = np.average(inspections.features, axis=0, weights=weights)
    feature_scale = (np.average(np.square(inspections.features - feature_mean), axis=0, weights=weights) + 1e-5) ** -0.5
    feature_scale[-COLOUR_FEATURE_COUNT:] *= COLOUR_FEATURE_WEIGHT
    feature_scale *= math.sqrt(SCALED_FEATURE_VARIANCE / len(feature_scale))
    points = (inspections.features - feature_mean) * feature_scale
    vector_count = min(len(points), MAX_SUPPORT_VECTORS)
    support_vectors = points[np.linspace(0, len(points) - 1, vector_count).astype(int)]

    # Nyström approximation: in this basis the kernel machine is linear, with a bounded number of coefficients.
    basis = np.eye(vector_count + 1) * math.sqrt(BIAS_VARIANCE)
    gram_matrix = compute_rbf_kernel(support_vectors, support_vectors)[:, :-1]
    basis[:-1, :-1] = np.linalg.inv(np.linalg.cholesky(gram_matrix + 1e-4 * np.eye(vector_count))).T
    design_matrix = compute_rbf_kernel(points, support_vectors) @ basis
    network_scores = NETWORK_MARGIN_WEIGHT / LOG_ODDS_PER_SCORE * inspections.defect_margins
    correction = _solve_svm(design_matrix, 2.0 * is_reject - 1, network_scores, weights) * is_reject.any()
    is_good = ~is_reject
    similarity = np.r_[_solve_ridge(design_matrix[is_good, :-1], np.ones(is_good.sum()), weights[is_good]), 0]
    named_defects = _solve_ridge(design_matrix, 2.0 * defect_labels - 1, weights)
    return TaughtHead(
        feature_mean=feature_mean,
        feature_scale=feature_scale,
        support_vectors=support_vectors,
        kernel_coefficients=basis @ np.c_[correction, similarity, named_defects],
        component_weights=np.zeros(4),
        defect_thresholds=np.zeros(0),
    )


def _solve_ridge(design_matrix: Array, targets: Array, weights: Array) -> Array:
    weighted_transpose = design_matrix.T * weights
    penalty_matrix = L2_PENALTY * np.eye(design_matrix.shape[1])
    return np.linalg.solve(weighted_transpose @ design_matrix + penalty_matrix, weighted_transpose @ targets)


def _solve_svm(design_matrix: Array, labels: Array, offsets: Array, weights: Array) -> Array:
    """Minimize the squared hinge loss of `offsets + design_matrix @ solution`, for `labels` of -1 and 1.

    Each step of Newton's method is a ridge regression on the rows inside the margin.
    """
    is_active = np.ones(len(labels), bool)
    for _ in range(12):
        solution = _solve_ridge(design_matrix[is_active], (labels - offsets)[is_active], weights[is_active])
        was_active = is_active
        is_active = labels * (offsets + design_matrix @ solution) < 1
        if (is_active == was_active).all():
            break
    return solution


def _estimate_upper_quantile(values: Array, weights: Array, exceeding_fraction: float) -> float:
    """Return the level that `exceeding_fraction` of `values` exceed.

    A training set is too small to sample the far tail, so the top `TAIL_FRACTION` is modelled as exponential.
    """
    order = np.argsort(values)
    ranks = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    tail_start = float(np.interp(1 - TAIL_FRACTION, ranks, values[order]))
    mean_excess = float(np.average(np.maximum(values - tail_start, 0), weights=weights)) / TAIL_FRACTION
    return tail_start + max(mean_excess, 0.01) * math.log(TAIL_FRACTION / exceeding_fraction)
