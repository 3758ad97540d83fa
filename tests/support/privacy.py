"""In-process private training with seeded noise, and measurement of its actual privacy cost."""

from unittest.mock import patch

from fedledger_node.differential_privacy.accountant import PrivacyAccountant
from fedledger_node.differential_privacy.mechanism import Allowance, GaussianMechanism
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.keys import Keystream
from fedledger_node.federation.seam import Alone
from fedledger_node.training.private import limit_rows_per_card, train_private_model

DELTA = 1e-7


def make_mechanism(federation, epsilon=1.0, bank_index=0, **options):
    """Return a mechanism with the whole budget, whose noise is seeded by `bank_index`."""
    stream = Keystream(bytes([bank_index]) * 32)
    return GaussianMechanism(
        federation, PrivacyAccountant(epsilon, DELTA, 1), stream, **{"colluders": 1} | options
    )


def measure_privacy_costs(plan, task, neighbouring_tables, rows_per_card=None, epsilon=40):
    """Return each allowance's actual cost between two tables and its charge, as budget shares.

    The second run receives the first run's totals, as adaptive composition requires.
    """
    runs = []
    shares = {}
    original_sum = Allowance.sum
    original_allocate = GaussianMechanism.allocate

    def record_allocation(self, share, sum_count, squared_sensitivity):
        allowance = original_allocate(self, share, sum_count, squared_sensitivity)
        shares[allowance] = share * self.budget_fraction
        return allowance

    def record_sum(self, vector, sensitivity):
        # The sum is taken in both runs, so that they consume the same random draws.
        total = original_sum(self, vector, sensitivity)
        if len(runs) > 1:
            total = runs[0][len(runs[-1])][-1]
        runs[-1].append((self, vector / (self.noise * sensitivity.low), total))
        return total

    with (
        patch.object(Allowance, "sum", record_sum),
        patch.object(GaussianMechanism, "allocate", record_allocation),
    ):
        for table in neighbouring_tables:
            runs.append([])
            rows = prepare(task, table)
            if rows_per_card:
                rows = rows.take(limit_rows_per_card(rows, table["card"], rows_per_card))
            mechanism = make_mechanism(Alone(), epsilon, rows_per_unit=rows_per_card or 1)
            train_private_model(plan, task, rows, mechanism)
    costs = {}
    for (allowance, first_vector, _), (_, second_vector, _) in zip(*runs, strict=True):
        cost = ((first_vector - second_vector) ** 2).sum() / 2 / mechanism.accountant.rho
        costs[allowance] = costs.get(allowance, 0) + cost
    return [(cost, shares[allowance]) for allowance, cost in costs.items()]


def check_total_cost(costs):
    """Assert that no allowance cost more than its charge, and return the total cost."""
    assert all(cost <= charged * (1 + 1e-6) for cost, charged in costs), costs
    assert sum(charged for _, charged in costs) <= 1 + 1e-9
    return sum(cost for cost, _ in costs)
