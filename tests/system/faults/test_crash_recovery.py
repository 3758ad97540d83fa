"""Recovery after a process is killed or terminated at a chosen step of a round."""

import json
import shutil

import pytest

from fedledger_node.training.private import remove_history_steps
from fedledger_registry.errors import ConflictError
from fedledger_registry.statements import kinds
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.system.faults import node_patches
from tests.system.faults.harness import ROSTER, FaultHarness

OTHER_BANKS = ["bank-1", "bank-3"]
SELECTION_STEP = 16
"""A step after the pipeline and the bins are fitted, at which the first trees are growing."""


def test_killed_node_replays_on_its_original_snapshot_while_others_wait(harness, tmp_path):
    agreement_id = harness.create_roster_agreement(blur=0)
    request = {"agreement": agreement_id, "parameters": {"trees": 3, "blur": 0}}
    expected_digest = harness.finish_round(harness.propose_round(**request)).digest
    round_id = harness.run_round_until_step("bank-2", SELECTION_STEP, **request)
    client = harness.clients["bank-2"]
    harness.simulation.banks[0].write_parquet(tmp_path / "other.parquet")
    client.datasets.register("other", [tmp_path / "other.parquet"])
    client.agreements.sign(agreement_id, "other", hold_back=0.4)
    harness.restart("bank-2")

    assert harness.finish_round(round_id).digest == expected_digest
    assert min(harness.get_send_counts("bank-2", round_id)[: SELECTION_STEP + 1]) > 1
    assert all(set(harness.get_send_counts(name, round_id)) == {1} for name in OTHER_BANKS)
    assert len(harness.list_statements(kinds.Join, round_id)) == 3
    client.agreements.sign(agreement_id, "rows", hold_back=0.2)


def terminate_and_assert_clean_exit(harness, name, round_id):
    log_offset = len(harness.read_log(name))
    assert harness.terminate(name) == 0
    entries = map(json.loads, harness.read_log(name)[log_offset:].splitlines())
    assert [entry for entry in entries if entry["level"] != "info"] == []
    assert harness.list_statements(kinds.Decline, round_id) == []


def test_sigterm_during_sums_exits_cleanly_and_round_resumes(harness):
    harness.restart("bank-2", node_patches.extend_join_timeout)
    round_id = harness.run_round_until_step("bank-2", SELECTION_STEP, seconds=400)
    terminate_and_assert_clean_exit(harness, "bank-2", round_id)

    harness.restart("bank-2")
    assert harness.finish_round(round_id).roster == ROSTER
    assert min(harness.get_send_counts("bank-2", round_id)[: SELECTION_STEP + 1]) > 1
    assert len(harness.list_statements(kinds.Join, round_id)) == 3
    assert harness.clients["bank-2"].rounds.get(round_id).error is None


@pytest.mark.slow
def test_sigterm_while_waiting_for_roster_exits_cleanly_and_round_resumes(harness):
    harness.restart("bank-2", node_patches.extend_join_timeout)
    harness.kill("bank-3")
    round_id = harness.propose_round(seconds=400, join_seconds=400)
    wait_until(lambda: len(harness.list_statements(kinds.Join, round_id)) == 2)
    terminate_and_assert_clean_exit(harness, "bank-2", round_id)

    harness.restart("bank-2")
    harness.restart("bank-3")
    assert harness.finish_round(round_id).roster == ROSTER


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "plan"),
    [
        pytest.param(
            {"aggregations": ["homomorphic"]}, {"aggregation": "homomorphic"}, id="homomorphic"
        ),
        pytest.param(
            {
                "families": ["naive_bayes"],
                "modes": ["averaged"],
                "aggregations": ["median"],
                "updates_visible": True,
            },
            {
                "family": "naive_bayes",
                "mode": "averaged",
                "aggregation": "median",
                "parameters": {},
            },
            id="all-gather",
        ),
    ],
)
def test_killed_node_replays_round_with_other_aggregation(harness, terms, plan):
    agreement_id = harness.create_roster_agreement(**terms)
    round_id = harness.run_round_until_step("bank-1", 4, agreement=agreement_id, **plan)
    harness.restart("bank-1")
    assert harness.clients["bank-3"].rounds.follow(round_id).version == 1
    assert min(harness.get_send_counts("bank-1", round_id)[:5]) > 1
    if plan["aggregation"] == "homomorphic":
        # Encryption is randomized, so the same vector gives another ciphertext.
        harness.taps["bank-1"].vectors.clear()
    assert not harness.find_reused_masks()


@pytest.mark.slow
def test_restart_neither_refunds_budget_nor_resamples_noise(harness):
    task = remove_history_steps(harness.simulation.task).to_toml()
    agreement_id = harness.create_roster_agreement(task=task, epsilon=100)
    round_id = harness.run_round_until_step("bank-2", 3, agreement=agreement_id, budget=0.5)
    harness.restart("bank-2")
    harness.finish_round(round_id)
    assert min(harness.get_send_counts("bank-2", round_id)[:4]) > 1
    assert harness.clients["bank-2"].agreements.get(agreement_id).budget_spent == 0.5


@pytest.mark.slow
def test_regional_round_survives_kills_of_banks_and_both_hubs(tmp_path):
    with FaultHarness(tmp_path) as harness:
        harness.start_consortium(regional_banks=["bank-1", "bank-2"])
        round_id = harness.run_round_until_step("bank-1", 5)
        tap = harness.taps["bank-1"]
        for target, next_step in (("bank-2", 9), ("region", 13), ("hub", 17), ("bank-1", None)):
            harness.restart(target)
            tap.release(until=next_step)
            assert next_step is None or tap.withholding.wait(DEFAULT_TIMEOUT_SECONDS)
        harness.finish_round(round_id)


@pytest.mark.slow
def test_node_killed_before_first_sum_resumes_even_after_reboot(harness):
    harness.kill("bank-3")
    round_id = harness.propose_round(join_seconds=180)
    wait_until(lambda: len(harness.list_statements(kinds.Join, round_id)) == 2)
    harness.restart("bank-2", node_patches.simulate_reboot)
    harness.restart("bank-3")
    assert harness.finish_round(round_id).roster == ROSTER
    harness.restart("bank-2")


def restart_with_altered_sum(harness):
    harness.restart("bank-2", node_patches.alter_third_sum)


def restart_after_reboot(harness):
    harness.restart("bank-2", node_patches.simulate_reboot)


def restart_from_copied_directory(harness):
    directory = harness.directory / "bank-2"
    copy = shutil.copytree(directory, directory.with_name("copy"))
    shutil.rmtree(directory)
    copy.rename(directory)
    harness.restart("bank-2")


@pytest.mark.parametrize(
    ("restart_node", "cause"),
    [
        (restart_with_altered_sum, "its replay differs at sum 3"),
        pytest.param(restart_after_reboot, "the machine has restarted", marks=pytest.mark.slow),
        pytest.param(restart_from_copied_directory, "restored", marks=pytest.mark.slow),
    ],
)
def test_node_declines_if_replay_could_reuse_mask(harness, restart_node, cause):
    round_id = harness.run_round_until_step("bank-2", 5)
    harness.kill("bank-2")
    restart_node(harness)
    with pytest.raises(ConflictError, match=rf"bank-2 \(cannot resume\).*{cause}"):
        harness.clients["bank-2"].rounds.follow(round_id)
    assert not harness.find_reused_masks()
    wait_until(lambda: not harness.list_journal_ids())
    harness.restart("bank-2")


def test_tap_detects_reused_mask(harness):
    round_id = harness.run_round_until_step("bank-2", 5)
    harness.restart("bank-2", node_patches.alter_third_sum, node_patches.disable_replay_check)
    assert wait_until(harness.find_reused_masks) == {"bank-2": [(round_id, 3)]}
    wait_until(lambda: not harness.list_journal_ids())
    harness.taps["bank-2"].vectors.clear()
    harness.restart("bank-2")


def test_round_survives_hub_kill_with_banks_one_step_apart(harness):
    round_id = harness.run_round_until_step("bank-2", 7)
    harness.wait_until_sent(round_id, 8, OTHER_BANKS)
    harness.restart("hub")
    assert harness.finish_round(round_id).roster == ROSTER


def test_round_survives_hub_kill_before_all_banks_have_last_total(harness):
    agreement_id = harness.create_roster_agreement(blur=0)
    request = {"agreement": agreement_id, "parameters": {"trees": 1, "blur": 0}}
    first_round = harness.finish_round(harness.propose_round(**request))
    last_step = harness.taps["bank-1"].count_steps(first_round.id) - 1
    round_id = harness.run_round_until_step("bank-2", last_step, **request)
    wait_until(lambda: len(harness.list_statements(kinds.Push, round_id)) == 2)
    harness.restart("bank-1")  # It has submitted its result, and must not submit it again.
    harness.restart("hub")
    assert harness.finish_round(round_id).version == 2
    assert len(harness.list_statements(kinds.Push, round_id)) == 3


def test_round_survives_chain_outage_and_node_kill_before_result_is_submitted(harness):
    round_id = harness.run_round_until_step("bank-2", 7)
    model_directory = harness.directory / "bank-2" / "models"
    earlier_files = set(model_directory.glob("*.fedledger"))
    harness.kill("chain")
    harness.taps["bank-2"].release()
    wait_until(lambda: set(model_directory.glob("*.fedledger")) - earlier_files)
    harness.restart("bank-2")
    harness.restart("chain")

    published = harness.finish_round(round_id)
    assert len(harness.list_statements(kinds.Push, round_id)) == 3
    assert len(harness.ledger.state.list_versions_by_digest(published.digest)) == 1


@pytest.mark.slow
def test_other_bank_uploads_version_if_first_bank_is_killed(harness):
    harness.taps["bank-1"].drop_uploads = True
    published = harness.finish_round(harness.propose_round())
    harness.kill("bank-1")
    harness.taps["bank-1"].drop_uploads = False
    models = harness.clients["bank-4"].models
    wait_until(lambda: models.version(published.model, published.version).held)
    harness.restart("bank-1")
