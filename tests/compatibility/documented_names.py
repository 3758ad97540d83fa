"""The Python names that the docs of release 1 mention outside their examples.

The constants in `limits.md` and the private names that `extending.md` and `ledger.md` tell a
maintainer to edit are left out: the docs give them as locations in the source, not as imports.
"""

import re
from importlib import import_module

from tests.compatibility.interfaces import SOURCE_ROOT

STATEMENT_CLASSES = """
    Apply Admit Suspend Reinstate Remove Leave RotateKeys ReplaceKeys ReplaceHub Answer Seal
    ProposeAgreement SignAgreement Withdraw ProposeRound Join CloseRoster Decline Push
    RegisterLocal Share Report Acknowledge Promote RollBack Revoke
"""

# Each name maps to the parameters that the docs show for it. A name without a module is a class
# that the docs mention without an import path, so it may move.
DOCUMENTED_NAMES = {
    "fedledger:AgreementRequest": [],
    "fedledger:Budget": [],
    "fedledger:FedledgerError": [],
    "fedledger:LocalRequest": [],
    "fedledger:MotionRequest": [],
    "fedledger:RoundRequest": [],
    "fedledger:ScheduleRequest": [],
    "fedledger:TrialRequest": [],
    "fedledger:VotingRule": [],
    "fedledger_node.features.steps.encrypt:decrypt": ["value", "key"],
    "fedledger_node.federation.seam:Alone": [],
    "fedledger_node.federation.seam:Federation.sum": ["words", "sensitivity"],
    "fedledger_node.learning.families:FAMILIES": [],
    "fedledger_node.learning.family:Averaged": ["learner"],
    "fedledger_node.learning.family:Family": ["averaged"],
    "fedledger_node.learning.family:United": [],
    "fedledger_registry.evidence.export:export_evidence": ["ledger", "signer", "models", "card"],
    "fedledger_registry.evidence.verify:verify": [],
    "fedledger_registry.hub.client:HubClient.pull": [],
    "fedledger_registry.hub.client:HubClient.push": [],
    "fedledger_registry.hub.client:HubClient.share": [],
    "fedledger_registry.ledger.client:Ledger": ["payer", "witness", "checkpoint"],
    "fedledger_registry.ledger.client:Ledger.submit": [],
    **{f"fedledger_registry.statements.kinds:{name}": [] for name in STATEMENT_CLASSES.split()},
    ":Allowance": [],
    ":ColumnStep": [],
    ":Encrypting": [],
    ":HistoryError": [],
    ":Masked": [],
    ":NotFoundError": [],
    ":Principal": [],
    ":Role.TRAINER": [],
    ":Round.abort": ["now"],
    ":Sharded": [],
    ":State.policy": [],
    ":Step": [],
}


def resolve_name(qualified_name):
    """Return the object named `module:attribute.path`; an empty module means the class's own."""
    module_name, _, path = qualified_name.partition(":")
    attributes = path.split(".")
    value = import_module(module_name or _find_defining_module(attributes[0]))
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def _find_defining_module(class_name):
    definition = re.compile(rf"^class {class_name}\b", re.MULTILINE)
    for path in sorted(SOURCE_ROOT.glob("*/fedledger*/**/*.py")):
        if definition.search(path.read_text()):
            parts = path.relative_to(SOURCE_ROOT).with_suffix("").parts[1:]
            return ".".join(parts).removesuffix(".__init__")
    raise LookupError(f"No module defines the class {class_name}.")
