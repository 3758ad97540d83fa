"""The steps by which a forger would make modified evidence consistent again."""

import json

from fedledger_registry.canonical import compute_sha256, encode_canonical_json
from fedledger_registry.evidence.archive import encode_signed_statements
from fedledger_registry.statements.kinds import Seal
from fedledger_registry.statements.signed import UnsignedStatement
from fedledger_registry.storage.evidence_files import MANIFEST_FILE, SEAL_FILE


def rebuild_manifest(files, **overrides):
    """Return `files` with a manifest that lists their digests and has the keys in `overrides`."""
    digests = {
        name: compute_sha256(files[name]) for name in files.keys() - {MANIFEST_FILE, SEAL_FILE}
    }
    manifest = json.loads(files[MANIFEST_FILE]) | {"files": digests} | overrides
    return files | {MANIFEST_FILE: encode_canonical_json(manifest)}


def sign_seal(scenario, files, identity, date):
    """Return `identity`'s signature of the seal for the manifest in `files` at `date`."""
    head = json.loads(files[MANIFEST_FILE])["head"]
    seal = Seal(head, date, compute_sha256(files[MANIFEST_FILE]))
    domain = scenario.banks.consortium.domain
    return identity.signer.sign(UnsignedStatement(domain, seal, identity.address, 1, 1, head))


def forge_seal(scenario, files, signers=None):
    """Return `files` with a new seal by `signers`, by default a colluding majority."""
    if signers is None:
        signers = scenario.banks.members[:3]
    date = scenario.banks.ledger.get_time()
    signatures = [sign_seal(scenario, files, identity, date) for identity in signers]
    return files | {SEAL_FILE: encode_signed_statements(signatures)}
