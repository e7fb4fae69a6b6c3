"""The running balanced accuracy of one participant's predictions, which outcomes report as `Reliability`."""

import math
from collections.abc import Iterable

from affectloop.core.events import Reliability

_Z_SCORE_95 = 1.96


class RunningAccuracy:
    """Accumulate predictions into a balanced accuracy with a 95% confidence interval (Agresti and Caffo, 2000)."""

    def __init__(self) -> None:
        # Index 0 is the negative class, and index 1 the positive class.
        self._correct_counts = [0.0, 0.0]
        self._trial_counts = [0, 0]

    def add_prediction(self, is_positive: bool, p_positive: float) -> None:
        """Score the probability `p_positive` against the true class `is_positive`. Exactly 0.5 is half correct."""
        if p_positive == 0.5:
            score = 0.5
        else:
            is_predicted_positive = p_positive > 0.5
            score = float(is_predicted_positive == is_positive)
        class_index = int(is_positive)
        self._correct_counts[class_index] += score
        self._trial_counts[class_index] += 1

    def compute_reliability(self) -> Reliability:
        """Return the accuracy so far and its interval. Until both classes have a trial, the accuracy is None."""
        trial_count = sum(self._trial_counts)
        if not all(self._trial_counts):
            return Reliability(trials=trial_count, accuracy=None, low=0.0, high=1.0, above_chance=False)
        recalls = []
        adjusted_recalls = []
        variances = []
        for correct_count, class_trial_count in zip(self._correct_counts, self._trial_counts, strict=True):
            recalls.append(correct_count / class_trial_count)
            # The interval adds one correct and one wrong prediction to each class.
            adjusted_trial_count = class_trial_count + 2
            adjusted_recall = (correct_count + 1) / adjusted_trial_count
            adjusted_recalls.append(adjusted_recall)
            variances.append(adjusted_recall * (1 - adjusted_recall) / adjusted_trial_count)
        accuracy = sum(recalls) / 2
        centre = sum(adjusted_recalls) / 2
        half_width = _Z_SCORE_95 * math.sqrt(sum(variances)) / 2
        low = max(0.0, min(centre - half_width, accuracy))
        high = min(1.0, max(centre + half_width, accuracy))
        return Reliability(
            trials=trial_count,
            accuracy=round(accuracy, 4),
            low=round(low, 4),
            high=round(high, 4),
            above_chance=low > 0.5,
        )


def compute_reliability(predictions: Iterable[tuple[bool, float]]) -> Reliability:
    """Return the balanced accuracy and its interval for `predictions`, which are (is_positive, p_positive) pairs."""
    running_accuracy = RunningAccuracy()
    for is_positive, p_positive in predictions:
        running_accuracy.add_prediction(bool(is_positive), p_positive)
    return running_accuracy.compute_reliability()
