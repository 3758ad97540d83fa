"""Random steps on a consortium, each checked against the reference model.

The `bank` under test is an `InProcessBank` or a `ProcessBank`.
"""

from collections import Counter
from copy import deepcopy

import pytest

from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from tests.support.waiting import wait_until
from tests.system.serving.inputs import SENT_COLUMN, UNSENT_COLUMN, get_payment
from tests.system.serving.reference import ReferenceModel

FIRST_MODEL = "fraud"
SECOND_MODEL = "chargeback"
STEP_NAMES = (
    *("promote_new", "promote_new", "amend_and_promote", "amend_and_promote", "promote_existing"),
    *("revoke", "vote_rollback", "pin", "unpin", "refuse", "allow", "roll_back_here"),
    *("register", "restart", "promote_while_down", "disturb_other_bank"),
)


class Scenario:
    """Starts with a first model that has answered a payment which names no model.

    A step takes a `random.Random` and a model's name. It returns False if it does not apply.
    """

    def __init__(self, bank):
        self.bank = bank
        self.models = {FIRST_MODEL: ReferenceModel(), SECOND_MODEL: ReferenceModel()}
        self.step_counts = Counter()
        self._extra_columns = dict.fromkeys(self.models)
        self._is_data_broken = False
        self._vote(FIRST_MODEL, "promote", self._publish(FIRST_MODEL))
        self._check_payments()

    def run_step(self, name, random):
        """Run the step `name` if it applies, and then check every model's payments."""
        model = FIRST_MODEL if random.random() < 0.7 else SECOND_MODEL
        if not self.models[model].has_answered:
            self._repair_data()
        if getattr(self, name)(random, model) is not False:
            self.step_counts[name] += 1
            self._check_payments()

    def promote_new(self, random, model):
        self._vote(model, "promote", self._publish(model), random)

    def amend_and_promote(self, random, model):
        self._extra_columns[model] = random.choice([None, SENT_COLUMN, UNSENT_COLUMN])
        self.promote_new(random, model)

    def promote_existing(self, random, model):
        reference = self.models[model]
        numbers = [n for n in reference.list_unrevoked() if n != reference.champion]
        return bool(numbers) and self._vote(model, "promote", random.choice(numbers), random)

    def revoke(self, random, model):
        reference = self.models[model]
        numbers = reference.list_unrevoked()
        numbers += [reference.served] * 3 * (reference.served in numbers)
        return bool(numbers) and self._vote(model, "revoke", random.choice(numbers), random)

    def vote_rollback(self, random, model):
        reference = self.models[model]
        numbers = [n for n in reference.list_unrevoked() if n in reference.statuses]
        numbers = [n for n in [0, *numbers] if n != (reference.champion or 0)]
        return bool(numbers) and self._vote(model, "roll_back", random.choice(numbers), random)

    def pin(self, random, model):
        reference = self.models[model]
        if not reference.version_count:
            return False
        number = random.randint(1, reference.version_count)
        expected = deepcopy(reference)
        expected.pinned, expected.is_stopped = number, False
        return self._request("pin", model, number, reference.can_serve(number) and expected)

    def unpin(self, _, model):
        reference = self.models[model]
        if not (reference.pinned or reference.is_stopped):
            return False
        expected = deepcopy(reference)
        expected.pinned, expected.is_stopped = None, False
        return self._request("unpin", model, reference.pinned, expected)

    def refuse(self, random, model):
        reference = self.models[model]
        if not reference.served:
            return False
        number = random.choice([reference.served, random.randint(1, reference.version_count)])
        expected = deepcopy(reference)
        expected.refused.add(number)
        if expected.pinned == number:
            expected.pinned = None
        return self._request("refuse", model, number, expected.predict_version() and expected)

    def allow(self, random, model):
        reference = self.models[model]
        if not reference.refused:
            return False
        expected = deepcopy(reference)
        expected.refused.remove(number := random.choice(sorted(reference.refused)))
        return self._request("allow", model, number, expected)

    def roll_back_here(self, _, model):
        reference = self.models[model]
        if not reference.served:
            return False
        target = reference.predict_rollback_target()
        expected = deepcopy(reference)
        expected.refused.add(reference.served)
        expected.pinned = None
        if expected.predict_version() != target:
            expected.pinned = target
        return self._request("roll_back", model, reference.served, target and expected)

    def stop(self, _, model):
        reference = self.models[model]
        if not reference.served:
            return False
        expected = deepcopy(reference)
        expected.pinned, expected.is_stopped = None, True
        return self._request("stop", model, reference.served, expected)

    def register(self, random, _):
        """Register the bank's rows in another order, or without a column that every task reads."""
        has_unanswered = any(ref.served and not ref.has_answered for ref in self.models.values())
        self._is_data_broken = random.random() < 0.5 and not has_unanswered
        self.bank.register("broken" if self._is_data_broken else "reversed")

    def restart(self, *_):
        self.bank.restart()

    def promote_while_down(self, _, model):
        number = self._publish(model)
        self.bank.restart(lambda: self._vote(model, "promote", number))

    def disturb_other_bank(self, random, _):
        return self.bank.disturb_other_bank(random)

    def _repair_data(self):
        if self._is_data_broken:
            self.bank.register("original")
            self._is_data_broken = False

    def _publish(self, model):
        self._repair_data()
        reference = self.models[model]
        reference.version_count = self.bank.publish(model, self._extra_columns[model])
        if self._extra_columns[model] == UNSENT_COLUMN:
            reference.unreadable.add(reference.version_count)
        return reference.version_count

    def _vote(self, model, action, number, random=None):
        self.bank.pass_vote(model, action, number, bool(random) and random.random() < 0.3)
        self.models[model].apply_vote(action, number)

    def _request(self, action, model, number, expected):
        """Preview, send and repeat an approver's request. A false `expected` is a rejection."""
        send = getattr(self.bank.serving, action)
        before = self.bank.serving.get(model)
        if not expected:
            for dry_run in (True, False):
                with pytest.raises(ConflictError):
                    send(model, number, dry_run=dry_run)
            assert self.bank.serving.get(model) == before
            return
        preview = send(model, number, dry_run=True)
        assert self.bank.serving.get(model) == before
        for _ in range(2):
            result = send(model, number)
            assert (result.version, result.pinned) == (expected.predict_version(), expected.pinned)
            assert (result.version, result.threshold) == (preview.version, preview.threshold)
        self.models[model] = expected

    def _check_payments(self):
        for model, reference in self.models.items():
            if reference.version_count:
                self._check_model(model, reference)
        if self.models[FIRST_MODEL].served:
            assert self.bank.score([get_payment()]).model == FIRST_MODEL
        else:
            with pytest.raises(NotFoundError):
                self.bank.score([get_payment()])

    def _check_model(self, model, reference):
        payments = [get_payment()]
        was_served = reference.served
        reference.settle()
        if reference.has_answered and was_served and reference.served:
            self.bank.score(payments, model)  # The swap may be unfinished, or need this payment.
        wait_until(
            lambda: self.bank.serving.get(model).version == reference.served,
            self.bank.swap_timeout,
            f"version {reference.served} of {model}",
        )
        assert self.bank.serving.get(model).revoked == (reference.served in reference.revoked)
        if reference.served is None:
            assert not (reference.has_answered and was_served) or reference.is_stopped
            with pytest.raises(NotFoundError):
                self.bank.score(payments, model)
        elif reference.served in reference.unreadable:
            assert not reference.has_answered
            with pytest.raises(InvalidInputError, match=UNSENT_COLUMN):
                self.bank.score(payments, model)
        else:
            assert self.bank.score(payments, model).version == reference.served
            reference.has_answered = True
