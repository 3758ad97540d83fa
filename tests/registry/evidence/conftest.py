from types import SimpleNamespace

import pytest

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.evidence.export import EvidenceDraft
from fedledger_registry.statements import kinds
from tests.support.chain import run_test_chain


@pytest.fixture(scope="package")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture(scope="package")
def scenario(chain):
    """Evidence of a promoted model. After its round, member 1 rotated keys and 5 was removed."""
    banks = chain.deploy_consortium(5)
    model = b"a model"
    ledger = banks.ledger
    banks.publish(banks.create_agreement(), compute_sha256(model))
    banks.cast_votes(ledger.state.vote(kinds.Promote, "fraud", 1), (2, 4, 5))
    retired_identity = banks.members[0]
    new_identity = retired_identity.derive_rotated()
    banks.submit_as(1, kinds.RotateKeys(new_identity.address, new_identity.exchange_key))
    banks.members[0] = new_identity
    banks.cast_votes(kinds.Remove(5, 0))
    banks.submit_as(2, kinds.RegisterLocal("own", compute_sha256(b"local")))
    draft = EvidenceDraft(
        banks.consortium.genesis, ledger.state, ledger.get_time(), [model], "# The card"
    )
    banks.cast_votes(draft.seal, (4, 3, 2, 1))
    return SimpleNamespace(
        banks=banks,
        evidence=draft.export(ledger.state),
        retired_identity=retired_identity,
        model=model,
    )
