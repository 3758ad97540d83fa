import pytest

from fedledger.demo.simulator import simulate


@pytest.fixture(scope="session")
def large_simulation(nodes):
    """Registers the data set `large`, whose 20% holdout has enough frauds for an evaluation."""
    simulation = simulate(4, cards=2500, days=30)
    for bank_index, table in enumerate(simulation.banks):
        nodes.register(bank_index, "large", table)
    return simulation
