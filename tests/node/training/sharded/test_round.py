"""A real round of three banks, of which one trains on two Dask workers."""

import pytest

from fedledger import AgreementRequest, RoundRequest
from fedledger.demo.simulator import simulate
from fedledger_registry.errors import ConflictError
from fedledger_registry.identity import Identity
from tests.support.cluster import DaskProcesses
from tests.support.processes import Processes


@pytest.mark.slow
def test_bank_on_dask_publishes_the_same_digest_as_in_one_process(tmp_path):
    with DaskProcesses(tmp_path / "dask") as dask, Processes(tmp_path) as processes:
        processes.create_consortium([Identity() for _ in range(3)])
        task = simulate(1, cards=60).task.to_toml()
        families = ["boosted_trees", "naive_bayes"]
        proposal = AgreementRequest(
            model="exact", task=task, families=families, blur=0, max_rounds_on_same_rows=100
        )
        agreement = processes.clients["bank-1"].agreements.propose(proposal).id
        for client in processes.clients.values():
            client.agreements.sign(agreement, "rows")

        def run_round(family="boosted_trees", evaluate=False, **parameters):
            client = processes.clients["bank-2"]
            request = RoundRequest(
                agreement=agreement, family=family, parameters=parameters, evaluate=evaluate
            )
            return client.rounds.follow(client.rounds.propose(request).id)

        def get_digest(round_):
            return processes.clients["bank-2"].models.version("exact", round_.version).digest

        single_process_digest = get_digest(run_round(trees=10, blur=0))
        processes.kill("bank-2")
        processes.start("bank-2", scheduler=dask.start(worker_count=2).scheduler)
        processes.clients["bank-2"].agreements.sign(agreement, "rows")
        assert get_digest(run_round(trees=10, blur=0, evaluate=True)) == single_process_digest

        # Without workers only the unshardable family trains, which shows that the trees used Dask.
        for worker in list(dask.workers):
            dask.kill(worker)
        assert run_round("naive_bayes", blur=0).version
        with pytest.raises(
            ConflictError, match=r"Declined by bank-2 \(cluster unavailable\).*has no workers"
        ):
            run_round(trees=10, blur=0)
