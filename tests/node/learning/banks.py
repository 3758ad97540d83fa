"""In-process banks under an agreement that makes updates visible."""

from datetime import UTC, datetime
from functools import partial
from unittest.mock import patch

from fedledger_node.federation.gather import AllGatherFederation
from fedledger_registry.replay.policy import Policy
from tests.support import banks


def make_policy(**terms):
    defaults = {"model": "fraud", "participants": ("a", "b", "c"), "task": "0" * 64}
    return Policy(**defaults | {"expires": datetime(2100, 1, 1, tzinfo=UTC)} | terms)


def run_visible(program, parts, noise_multiplier=0.0, **options):
    """Run `program` like `run_banks`, on a federation that allows `gather`."""
    with patch.object(
        banks, "Masked", partial(AllGatherFederation, policy=make_policy(updates_visible=True))
    ):
        return banks.run_banks(program, parts, noise_multiplier, **options)
