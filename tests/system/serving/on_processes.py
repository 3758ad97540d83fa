"""Three banks as real processes, and payments that are sent to the first without a pause."""

import threading
from collections import Counter
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

import urllib3

from fedledger import AgreementRequest, RoundRequest
from fedledger_registry.identity import Identity
from tests.support.processes import Processes
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS
from tests.system.serving.inputs import create_task, get_payment, get_rows
from tests.system.serving.scenario import FIRST_MODEL, STEP_NAMES, Scenario

BANK_NAMES = ("bank-1", "bank-2", "bank-3")
_DATASET = "serving"


class ProcessBank(Processes):
    """Bank 1, whose model's votes pass with any two banks."""

    swap_timeout = DEFAULT_TIMEOUT_SECONDS

    def start_consortium(self):
        self.create_consortium([Identity() for _ in BANK_NAMES])
        self._agreements = {FIRST_MODEL: (1, "another task")}
        self._approver_tokens = {}
        self.approvers = {}
        for index, name in enumerate(BANK_NAMES):
            self._register_rows(name, get_rows(index))
            self._approver_tokens[name] = self.clients[name].access.issue("bo", ["approver"]).token
            self.approvers[name] = self.create_client(name, self._approver_tokens[name])
        self.scorer_token = self.clients["bank-1"].access.issue("payments", ["scorer"]).token
        self.is_down = False
        self.restart_count = 0
        self._variant = "original"

    @property
    def serving(self):
        return self.approvers["bank-1"].serving

    @property
    def url(self):
        return self._urls["bank-1"]

    def publish(self, model, extra_column=None, **parameters):
        """Train a version in a round, after an amendment if the task changes."""
        if self._variant != "original":
            self.register("original")
        proposer = self.clients["bank-3"]
        agreement_id, current_column = self._agreements.get(model, (None, "no task"))
        if current_column != extra_column:
            request = AgreementRequest(
                model=model,
                amends=agreement_id,
                task=create_task(extra_column).to_toml(),
                max_rounds_on_same_rows=10_000,
            )
            agreement_id = proposer.agreements.propose(request).id
            for approver in self.approvers.values():
                approver.agreements.sign(agreement_id, _DATASET)
            self._agreements[model] = (agreement_id, extra_column)
        request = RoundRequest(agreement=agreement_id, parameters={"trees": 3} | parameters)
        round_ = self.clients["bank-1"].rounds.follow(proposer.rounds.propose(request).id)
        assert round_.version, round_
        return round_.version

    def pass_vote(self, model, action, number, is_own_vote=False):
        for name in ("bank-2", "bank-1" if is_own_vote else "bank-3"):
            vote = getattr(self.approvers[name].models, action)(model, number)
        assert vote.carried

    def register(self, variant):
        rows = get_rows()
        variants = {"original": rows, "reversed": rows.reverse(), "broken": rows.drop("amount")}
        self._register_rows("bank-1", variants[variant])
        self._variant = variant

    def restart(self, while_down=None):
        self.is_down = True
        self.restart_count += 1
        self._restart_node("bank-1", while_down)
        self.is_down = False

    def disturb_other_bank(self, random):
        index = random.choice([1, 2])
        self._restart_node(BANK_NAMES[index])
        self._register_rows(BANK_NAMES[index], get_rows(index))

    def score(self, payments, model=None):
        return self.clients["bank-1"].scoring.score(payments, model)

    def _restart_node(self, name, while_down=None):
        self.kill(name)
        if while_down:
            while_down()
        self.start(name)
        self.approvers[name] = self.create_client(name, self._approver_tokens[name])

    def _register_rows(self, name, rows):
        rows.write_parquet(path := self.directory / "upload.parquet")
        self.clients[name].datasets.register(_DATASET, [path])


class LoadReport(NamedTuple):
    step_counts: Counter
    outcome_counts: Counter
    """The request counts by outcome: "answered", "node down" or a failure's description."""
    versions: set
    """The versions that answered."""


@contextmanager
def _send_payments(bank, report, sender_count, pause):
    """Send payments that name no model. Only a request that overlaps a kill may go unanswered."""
    stop = threading.Event()
    lock = threading.Lock()
    headers = {"authorization": f"Bearer {bank.scorer_token}"}

    def send_payment(pool, sequence_number):
        payment = get_payment() | {"card": f"load-{sequence_number % 1000}"}
        restart_count, was_down = bank.restart_count, bank.is_down
        try:
            response = pool.request(
                "POST", f"{bank.url}/v1/score", json={"transactions": [payment]}
            )
        except urllib3.exceptions.HTTPError as error:
            stop.wait(0.05)
            is_killed = was_down or bank.is_down or restart_count != bank.restart_count
            return "node down" if is_killed else type(error).__name__
        if response.status != 200 or response.json()["model"] != FIRST_MODEL:
            return f"{response.status} {response.data.decode()}"
        report.versions.add(response.json()["version"])
        return "answered"

    def send_until_stopped():
        sequence_number = 0
        with urllib3.PoolManager(headers=headers, retries=False, timeout=120) as pool:
            while not stop.wait(pause):
                outcome = send_payment(pool, sequence_number := sequence_number + 1)
                with lock:
                    report.outcome_counts[outcome] += 1

    senders = [threading.Thread(target=send_until_stopped) for _ in range(sender_count)]
    for sender in senders:
        sender.start()
    try:
        yield
    finally:
        stop.set()
        for sender in senders:
            sender.join()


def run_under_load(scenario, step_names, seed, sender_count=2, pause=0.0):
    """Run `step_names` on a `ProcessBank`, with `pause` seconds between a sender's requests."""
    random = Random(seed)
    report = LoadReport(scenario.step_counts, Counter(), set())
    with _send_payments(scenario.bank, report, sender_count, pause):
        for name in step_names:
            scenario.run_step(name, random)
    return report


def run_random_steps(directory, step_count, seed, **load_options):
    """Start a consortium in `directory`, and run `step_count` applicable steps under load."""
    with ProcessBank(directory) as bank:
        bank.start_consortium()
        scenario = Scenario(bank)
        random = Random(seed)

        def generate_step_names():
            while scenario.step_counts.total() < step_count:
                yield random.choice(STEP_NAMES)

        return run_under_load(scenario, generate_step_names(), seed, **load_options)
