"""Privacy accounting in zero-concentrated differential privacy (zCDP), with dp-accounting.

Gaussian releases compose by adding their rho. An agreement's epsilon and delta are therefore
converted to one total rho, of which each round spends a share.
"""

import math
from functools import cache
from typing import Any

from fedledger_registry.errors import ConflictError, build_missing_extra_error

_RENYI_ORDERS = [1 + 1.1**power / 10 for power in range(120)]


@cache
def compute_total_rho(epsilon: float, delta: float) -> float:
    """Return the largest rho that satisfies `epsilon` and `delta`.

    The result is truncated to three significant digits, so that it is the same at every bank.

    Raises:
        InvalidInputError: If the `privacy` extra is not installed.
    """
    dp_accounting = _import_dp_accounting()
    deviation = dp_accounting.calibrate_dp_mechanism(
        _make_rdp_accountant,
        dp_accounting.GaussianDpEvent,
        epsilon,
        delta,
        dp_accounting.ExplicitBracketInterval(1e-3, 1e5),
    )
    rho = 0.5 / deviation**2
    exponent = math.floor(math.log10(rho)) - 2
    return float(f"{math.floor(rho / 10.0**exponent)}e{exponent}")


class PrivacyAccountant:
    """The privacy accountant of one round.

    Args:
        epsilon: The agreement's total epsilon.
        delta: The agreement's delta.
        budget_share: The fraction of the agreement's budget that the round was charged.
    """

    def __init__(self, epsilon: float, delta: float, budget_share: float) -> None:
        self.rho = compute_total_rho(epsilon, delta) * budget_share
        self._delta = delta
        self._rdp_accountant = _make_rdp_accountant()
        self._max_epsilon = (
            _make_rdp_accountant()
            .compose(_import_dp_accounting().ZCDpEvent(self.rho))
            .get_epsilon(delta)
        )

    @property
    def epsilon(self) -> float:
        """The epsilon spent by the releases so far."""
        return float(self._rdp_accountant.get_epsilon(self._delta))

    def charge(self, rho: float, release_count: int) -> None:
        """Record `release_count` releases of `rho` each, before they are made.

        Raises:
            ConflictError: If they would exceed the round's budget.
        """
        self._rdp_accountant.compose(_import_dp_accounting().ZCDpEvent(rho), release_count)
        if self.epsilon > self._max_epsilon * (1 + 1e-9):
            raise ConflictError("The training program asked for more than the round's budget.")


def _make_rdp_accountant() -> Any:
    return _import_dp_accounting().rdp.RdpAccountant(_RENYI_ORDERS)


def _import_dp_accounting() -> Any:
    try:
        import dp_accounting
    except ImportError:
        raise build_missing_extra_error(
            "privacy", "Differential privacy needs dp-accounting."
        ) from None
    return dp_accounting
