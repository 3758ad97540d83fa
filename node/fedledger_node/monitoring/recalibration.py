"""Fitting the threshold and the calibration to the served version, to keep the alert budget."""

import time

from fedledger_node.access.audit import AuditLog
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.schemas.evaluations import Calibration as FittedCalibration
from fedledger_node.schemas.scoring import Calibration, ScoringSettings
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.serving.served import LoadedModel
from fedledger_registry.errors import ConflictError, FedledgerError

_RETRY_DELAY_SECONDS = 300


class ThresholdRecalibrator:
    """Applies a calibration on request, and again whenever another version is served."""

    def __init__(
        self,
        selector: VersionSelector,
        deployments: DeploymentCache,
        evaluations: EvaluationService,
        audit: AuditLog,
    ) -> None:
        self._selector = selector
        self._deployments = deployments
        self._evaluations = evaluations
        self._audit = audit
        self._retry_times: dict[str, float] = {}
        """The earliest next attempt, by the digest of a version whose recalibration failed."""

    def apply_evaluation(self, model: str, number: int) -> ScoringSettings:
        """Calibrate version `number` of `model` to the current alert budget and holdout rows.

        Returns:
            The new scoring settings, which have automatic recalibration turned on.

        Raises:
            NotFoundError: The version has not been evaluated.
            ConflictError: Another version is served.
        """
        self._evaluations.get_evaluation(model, number)
        self._selector.refresh()
        served = self._selector.get_served(model)
        if (served_number := served.version.number) != number:
            raise ConflictError(
                f"This bank serves version {served_number}, and the threshold of version {number} "
                "does not apply to it.",
                f"Calibrate once version {number} is served.",
            )
        # The stored evaluation's calibration may be for an earlier budget or earlier rows.
        calibration, has_days = self._evaluations.compute_calibration(served.version, served.model)
        changes = _build_changes(number, calibration, has_days=has_days)
        return self._deployments.update_settings(model, changes)

    def recalibrate_if_due(self) -> None:
        """Recalibrate each model that has `refit` set and a calibration for another version.

        Raises:
            ConflictError: A recalibration failed. That version is not retried for five minutes.
        """
        for model in self._selector.list_served_models():
            served = self._selector.get_served(model)
            version = served.version
            settings = self._deployments.get_settings(model)
            is_calibrated = settings.calibration and settings.calibration.version == version.number
            may_retry = time.monotonic() >= self._retry_times.get(version.digest, 0)
            if settings.refit and not is_calibrated and may_retry:
                try:
                    self._recalibrate(served, settings)
                except FedledgerError as error:
                    self._retry_times[version.digest] = time.monotonic() + _RETRY_DELAY_SECONDS
                    raise ConflictError(
                        f"Version {version.number} of {model!r} keeps the previous version's "
                        f"alert rate. {error}"
                    ) from None

    def _recalibrate(self, served: LoadedModel, settings: ScoringSettings) -> None:
        model = served.version.model
        number = served.version.number
        calibration, has_days = self._evaluations.compute_calibration(served.version, served.model)
        with self._deployments.lock:
            # The settings or the served version may have changed during the computation.
            has_same_settings = self._deployments.get_settings(model) is settings
            if has_same_settings and self._selector.get_served(model) is served:
                changes = _build_changes(number, calibration, has_days=has_days)
                threshold = self._deployments.update_settings(model, changes).threshold
                detail = f"{model} version {number}, threshold={threshold}"
                self._audit.record("refit", person="the node", detail=detail)


def _build_changes(number: int, fitted: FittedCalibration, *, has_days: bool) -> ScoringSettings:
    """Return the settings for `fitted`. A daily budget gives a threshold only if `has_days`."""
    curve = Calibration(version=number, scores=fitted.scores, probabilities=fitted.probabilities)
    changes = ScoringSettings(calibration=curve, refit=True)
    if has_days:
        changes.threshold = fitted.threshold
    return changes
