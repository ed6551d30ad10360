"""Stages 2 and 3 of Marino, Beauseroy and Smolarz (2019): a patch autoencoder and SVMs. Used only for evaluation."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from spudsort.arrays import Array, Image
from spudsort_tools.evaluation import patch_features
from spudsort_tools.evaluation.inspector_test_set import SEVERITY_DEFECTS, MultiViewTuber
from spudsort_tools.inspector_config import LABELS, MAPS

HIDDEN_UNIT_COUNT = 50
WEIGHT_DECAY = 3e-6
# The maximum number of training patches for the autoencoder, for each patch SVM, and for each grid search.
MAX_AUTOENCODER_PATCH_COUNT = 12_000
MAX_SVM_PATCH_COUNT = 6000
MAX_SEARCH_PATCH_COUNT = 1500


class PatchBaseline:
    """Fitted on `tubers`. `serious_flags` gives, for each tuber, whether its defect is serious."""

    def __init__(self, tubers: Sequence[MultiViewTuber], serious_flags: Sequence[bool], seed: int) -> None:
        rng = np.random.default_rng(seed)
        patch_sets = {defect: _collect_patches(tubers, defect) for defect in SEVERITY_DEFECTS}
        all_patches = np.concatenate([patches for patches, _ in patch_sets.values()])
        pixels = rng.permutation(all_patches)[:MAX_AUTOENCODER_PATCH_COUNT] / 255
        autoencoder = MLPRegressor(
            hidden_layer_sizes=[HIDDEN_UNIT_COUNT], activation="logistic", alpha=WEIGHT_DECAY, random_state=seed
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            autoencoder.set_params(max_iter=60, tol=1e-7, learning_rate_init=0.003).fit(pixels - 0.5, pixels - 0.5)
        self._encoder_kernel = autoencoder.coefs_[0]
        self._encoder_bias = autoencoder.intercepts_[0]
        self._patch_svms = {}
        self._severity_svms = {}
        for defect, (patches, targets) in patch_sets.items():
            indices = rng.permutation(len(patches))[:MAX_SVM_PATCH_COUNT]
            self._patch_svms[defect] = _fit_svm(self._encode_patches(patches[indices]), targets[indices])
            examples = [
                (tuber, is_serious)
                for tuber, is_serious in zip(tubers, serious_flags, strict=True)
                if tuber.defect == defect
            ]
            extents = [
                max(
                    self.measure_extent(defect, crop.image, crop.maps[..., 0])
                    for crop in tuber.crops
                    if _has_defect(crop.labels, defect)
                )
                for tuber, _ in examples
            ]
            severity_targets = np.array([is_serious for _, is_serious in examples])
            self._severity_svms[defect] = _fit_svm(np.array(extents), severity_targets)

    def score_patches(self, defect: str, image: Image, tuber_mask: Array) -> Array:
        """Return the SVM score for `defect` of each flagged patch of `image`, and 0 for the other patches."""
        is_skin = patch_features.find_skin_patches(tuber_mask)
        scores = np.zeros(is_skin.shape)
        if is_skin.any():
            features = self._encode_patches(patch_features.extract_patches(image)[is_skin])
            scores[is_skin] = self._patch_svms[defect].decision_function(features)
        return scores * patch_features.remove_isolated_patches(scores > 0)

    def measure_extent(self, defect: str, image: Image, tuber_mask: Array) -> tuple[float, float, float]:
        """Return the number of patches flagged for `defect`, their fraction of the skin, and their total score."""
        scores = self.score_patches(defect, image, tuber_mask)
        flagged_count = float(np.count_nonzero(scores))
        skin_count = max(int(patch_features.find_skin_patches(tuber_mask).sum()), 1)
        return flagged_count, flagged_count / skin_count, float(scores.sum())

    def is_serious(self, defect: str, extent: tuple[float, float, float]) -> bool:
        """Classify the severity of `defect` from `extent`, the result of `measure_extent`."""
        return bool(self._severity_svms[defect].predict([extent])[0])

    def _encode_patches(self, patches: Array) -> Array:
        return 1 / (1 + np.exp(-((patches / 255 - 0.5) @ self._encoder_kernel + self._encoder_bias)))


def _has_defect(labels: Array, defect: str) -> bool:
    return bool(labels[LABELS.index(defect)] != 0)


def _collect_patches(tubers: Sequence[MultiViewTuber], defect: str) -> tuple[Array, Array]:
    """Return the skin patches of the crops that show `defect`, and whether each patch is defective."""
    patches = []
    targets = []
    for crop in (crop for tuber in tubers for crop in tuber.crops if _has_defect(crop.labels, defect)):
        is_skin = patch_features.find_skin_patches(crop.maps[..., 0])
        patches.append(patch_features.extract_patches(crop.image)[is_skin])
        targets.append(patch_features.find_defective_patches(crop.maps[..., MAPS.index(defect)])[is_skin])
    return np.concatenate(patches), np.concatenate(targets)


def _fit_svm(features: Array, targets: Array) -> SVC:
    parameter_grid: Mapping[str, list[float]] = {
        "svc__C": [1, 10, 100],
        "svc__gamma": [factor / features.shape[1] for factor in (0.3, 1, 3)],
    }
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), parameter_grid, cv=5)
    return search.fit(features[:MAX_SEARCH_PATCH_COUNT], targets[:MAX_SEARCH_PATCH_COUNT]).best_estimator_.fit(
        features, targets
    )
