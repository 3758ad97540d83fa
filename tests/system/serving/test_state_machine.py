"""Whatever the consortium does, payments are answered by the reference model's version."""

import tempfile
from pathlib import Path
from random import Random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from tests.system.serving.in_process import InProcessBank
from tests.system.serving.scenario import STEP_NAMES, Scenario


class ServingMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.scenario = Scenario(InProcessBank(Path(self.directory.name)))

    @rule(name=st.sampled_from([*STEP_NAMES, "stop"]), seed=st.integers(0, 1000))
    def run_step(self, name, seed):
        self.scenario.run_step(name, Random(seed))

    def teardown(self):
        self.scenario.bank.close()
        self.directory.cleanup()


TestServingMachine = ServingMachine.TestCase
TestServingMachine.settings = settings(
    max_examples=6, stateful_step_count=30, suppress_health_check=list(HealthCheck)
)
