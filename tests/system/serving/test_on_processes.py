"""Three real nodes. The tests use only the public client, and share one consortium in order."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedledger_registry.errors import ConflictError, NotFoundError
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.waiting import wait_until
from tests.system.serving.inputs import UNSENT_COLUMN, get_all_payments, get_payment
from tests.system.serving.on_processes import ProcessBank, run_under_load
from tests.system.serving.scenario import FIRST_MODEL, Scenario

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with ProcessBank(tmp_path_factory.mktemp("serving")) as bank:
        bank.start_consortium()
        yield Scenario(bank)


@pytest.fixture
def bank(scenario):
    return scenario.bank


def promote_new_version(bank, model, extra_column=None, **parameters):
    number = bank.publish(model, extra_column, **parameters)
    bank.pass_vote(model, "promote", number)
    wait_until(lambda: bank.serving.get(model).champion == number)
    return number


def get_answering_version(bank, model):
    return bank.score([get_payment()], model).version


def test_no_payment_is_refused_under_load(scenario):
    step_names = ["promote_new", "amend_and_promote", "pin", "revoke", "register", "restart"]
    step_names += ["unpin", "vote_rollback", "roll_back_here"]
    report = run_under_load(scenario, step_names, seed=2, sender_count=1, pause=0.02)
    assert report.outcome_counts.keys() <= {"answered", "node down"}
    assert len(report.versions) > 1 and report.step_counts.total() >= 7


def test_second_model_does_not_take_requests_that_name_no_model(bank):
    promote_new_version(bank, "second")
    assert get_answering_version(bank, "second") == 1
    assert bank.score([get_payment()]).model == FIRST_MODEL


def test_version_with_an_unsent_column_waits_across_a_restart(bank):
    promote_new_version(bank, "wider")
    assert get_answering_version(bank, "wider") == 1
    promote_new_version(bank, "wider", UNSENT_COLUMN)
    assert get_answering_version(bank, "wider") == 1
    bank.restart()
    (waiting,) = bank.serving.get("wider").waiting
    assert (waiting.version, waiting.reason) == (2, "payments")
    assert UNSENT_COLUMN in waiting.detail
    assert get_answering_version(bank, "wider") == 1
    assert "Version 2 of 'wider' is waiting" in (bank.directory / "bank-1.log").read_text()
    assert bank.score([get_payment()]).model == FIRST_MODEL


def test_former_champion_serves_after_a_revocation(bank):
    for _ in range(2):
        promote_new_version(bank, "revoked")
    assert get_answering_version(bank, "revoked") == 2
    bank.pass_vote("revoked", "revoke", 2)
    assert bank.serving.get("revoked").version == get_answering_version(bank, "revoked") == 1
    bank.pass_vote("revoked", "revoke", 1)
    assert bank.serving.get("revoked").revoked
    assert get_answering_version(bank, "revoked") == 1


def test_only_an_explicit_stop_serves_nothing(bank):
    model = "stopped"
    promote_new_version(bank, model)
    bank.serving.pin(model, bank.publish(model))
    bank.serving.refuse(model, 1)
    assert bank.serving.unpin(model).version == get_answering_version(bank, model) == 2
    assert bank.serving.allow(model, 1).version == 1
    bank.serving.refuse(model, 2)
    assert bank.serving.preview_vote(model, "roll_back", 0).version == 1
    bank.pass_vote(model, "roll_back", 0)
    status = bank.serving.get(model)
    assert (status.version, status.champion) == (get_answering_version(bank, model), None)
    assert "was voted out" in status.warnings[0]

    options = ["--node", bank.url, "--token-file", bank.directory / "bank-1" / "admin.token"]
    assert "serving stop" in run_fedledger("serving", "refuse", model, 1, *options, code=1).stderr
    assert run_fedledger_json("serving", "stop", model, 1, "--dry-run", *options)["stopped"]
    assert get_answering_version(bank, model) == 1
    bank.serving.stop(model, 1)
    with pytest.raises(NotFoundError):
        get_answering_version(bank, model)
    entry = bank.clients["bank-1"].access.audit(person="bo")[0]
    assert entry.detail == "stop version 1; stopped is served by no version, instead of version 1"


def test_repeated_rollback_refuses_one_version(bank):
    model = "repeated"
    for _ in range(3):
        promote_new_version(bank, model)
    assert bank.serving.roll_back(model).version == 2
    with pytest.raises(ConflictError, match="already gone back from version 3"):
        bank.serving.roll_back(model)
    bank.serving.allow(model, 3)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: bank.serving.roll_back(model, 3, expect=2), range(2)))
    assert [(result.version, result.refused) for result in results] == [(2, [3])] * 2


def test_rollback_never_chooses_a_version_that_was_voted_out(bank):
    model = "voted-out"
    for _ in range(3):
        promote_new_version(bank, model)
    bank.pass_vote(model, "roll_back", 2)
    assert bank.serving.get(model).version == 2
    result = bank.serving.roll_back(model)
    assert (result.version, result.pinned) == (1, None)


def test_balanced_version_keeps_the_alert_rate(bank):
    model = "balanced"

    def score_alerts(card_prefix):
        response = bank.score(get_all_payments(card_prefix), model)
        return response, sum(result.decision == "alert" for result in response.results)

    promote_new_version(bank, model, trees=20, learning_rate=0.3)
    _, first_alert_count = score_alerts("first-")
    promote_new_version(bank, model, trees=20, learning_rate=0.3, class_weight="balanced")
    response, alert_count = score_alerts("second-")
    assert response.version == 2
    assert sum(result.score >= 0.5 for result in response.results) > 1.5 * first_alert_count
    assert alert_count == pytest.approx(first_alert_count, rel=0.1)
    bank.restart()
    assert bank.score([get_payment()], model).threshold == response.threshold
    assert bank.serving.roll_back(model, 2).threshold == 0.5
