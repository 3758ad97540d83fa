"""Fedledger's public package: the Python client, the command line and the demo."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedledger.client import Client as Client
    from fedledger.loading import load_model as load_model
    from fedledger_node.schemas.agreements import AgreementRequest as AgreementRequest
    from fedledger_node.schemas.evaluations import Budget as Budget
    from fedledger_node.schemas.evaluations import VotingRule as VotingRule
    from fedledger_node.schemas.local import LocalRequest as LocalRequest
    from fedledger_node.schemas.local import TrialRequest as TrialRequest
    from fedledger_node.schemas.members import MotionRequest as MotionRequest
    from fedledger_node.schemas.monitoring import ScheduleRequest as ScheduleRequest
    from fedledger_node.schemas.rounds import RoundRequest as RoundRequest
    from fedledger_registry.errors import FedledgerError as FedledgerError

# Each export is imported on first access, so that the command line starts quickly.
_MODULE_BY_EXPORT = {
    "AgreementRequest": "fedledger_node.schemas.agreements",
    "Budget": "fedledger_node.schemas.evaluations",
    "Client": "fedledger.client",
    "FedledgerError": "fedledger_registry.errors",
    "LocalRequest": "fedledger_node.schemas.local",
    "MotionRequest": "fedledger_node.schemas.members",
    "RoundRequest": "fedledger_node.schemas.rounds",
    "ScheduleRequest": "fedledger_node.schemas.monitoring",
    "TrialRequest": "fedledger_node.schemas.local",
    "VotingRule": "fedledger_node.schemas.evaluations",
    "load_model": "fedledger.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'fedledger' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
