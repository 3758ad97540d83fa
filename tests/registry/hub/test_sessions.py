import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fedledger_registry import errors
from fedledger_registry.artifacts.envelope import Envelope
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.http.client import HttpClient
from fedledger_registry.hub.client import HubClient
from fedledger_registry.hub.messages import build_pull_statement
from fedledger_registry.hub.sessions import MAX_SESSIONS_PER_MEMBER, ChallengeIssuer, SessionStore
from fedledger_registry.identity import Identity
from fedledger_registry.replay.entries import Member
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import SignedStatement
from tests.support.hub import run_test_hub
from tests.support.slapd import run_slapd

MODEL = b"the bytes of a model"
DIGEST = compute_sha256(MODEL)
SECRET = bytes(range(32))


def respond_to_challenge(hub, member):
    challenge = HttpClient(hub.url).request_json("POST", "/v1/challenges")["challenge"]
    hub.banks.submit_as(member, kinds.Answer.from_challenge(bytes.fromhex(challenge), SECRET))
    address = hub.banks.members[member - 1].address
    return {"address": address, "challenge": challenge, "secret": SECRET.hex()}


def open_session(hub, proof):
    return HttpClient(hub.url).request_json("POST", "/v1/sessions", proof)["token"]


def list_copies(hub, token):
    return HttpClient(hub.url, token=token).request_json("GET", f"/v1/artifacts/{DIGEST}")[
        "senders"
    ]


def test_challenge_grants_one_session_to_responding_member(hub, banks, monkeypatch):
    monkeypatch.setattr("fedledger_registry.hub.service._LAG_TIMEOUT_SECONDS", 0)
    proof = respond_to_challenge(hub, 1)
    for change, cause in (
        ({"secret": "00" * 32}, "no response"),
        ({"address": banks.members[1].address}, "no response"),
        ({"address": Identity().address}, "not the key of an active member"),
        ({"challenge": ChallengeIssuer().issue().hex()}, "did not issue"),
    ):
        with pytest.raises(errors.FedledgerError, match=cause):
            open_session(hub, proof | change)
    assert hub.service.sessions.get(open_session(hub, proof)).member.name == "bank-1"
    with pytest.raises(errors.UnauthenticatedError, match="already used"):
        open_session(hub, proof)


def test_challenges_and_sessions_expire_and_sessions_are_limited():
    challenges = ChallengeIssuer(lifetime_seconds=0)
    member = Member(1, "bank-1", "", "")
    with pytest.raises(errors.UnauthenticatedError, match="expired"):
        challenges.consume(challenges.issue())
    expiring_sessions = SessionStore(lifetime_seconds=0)
    sessions = SessionStore()
    other_token = sessions.open(replace(member, id=2))
    tokens = [sessions.open(member) for _ in range(MAX_SESSIONS_PER_MEMBER + 1)]
    assert [sessions.get(token).member.id for token in (other_token, tokens[1])] == [2, 1]
    for store, token in (
        (expiring_sessions, expiring_sessions.open(member)),
        (sessions, tokens[0]),
    ):
        with pytest.raises(errors.UnauthenticatedError):
            store.get(token)


@pytest.mark.parametrize("vote", [kinds.Suspend, kinds.Remove])
def test_suspended_or_removed_member_loses_session_and_new_artifacts(hub, banks, vote):
    hub.create_client(1).push(MODEL, [4])
    token = open_session(hub, respond_to_challenge(hub, 4))
    assert list_copies(hub, token) == ["bank-1"]
    banks.cast_votes(vote(4, banks.ledger.state.epoch))
    with pytest.raises(errors.UnauthenticatedError):
        list_copies(hub, token)
    with pytest.raises(errors.ForbiddenError, match="active member"):
        hub.create_client(4).pull(DIGEST)
    later_digest = hub.create_client(1).push(b"later", [2, 4])
    stored = Envelope.from_bytes(hub.service.store.get(later_digest, "bank-1", "bank-1"))
    assert set(stored.grants) == {"bank-1", "bank-2"}


def test_key_rotation_invalidates_sessions_and_responses_but_not_artifacts(hub, banks, monkeypatch):
    monkeypatch.setattr("fedledger_registry.hub.service._LAG_TIMEOUT_SECONDS", 0)
    client = hub.create_client(2)
    token = open_session(hub, respond_to_challenge(hub, 2))
    unused_proof = respond_to_challenge(hub, 2)
    client.push(MODEL, [])
    client.identity = new_identity = client.identity.derive_rotated()
    banks.submit_as(2, kinds.RotateKeys(new_identity.address, new_identity.exchange_key))
    with pytest.raises(errors.UnauthenticatedError):
        list_copies(hub, token)
    with pytest.raises(errors.UnauthenticatedError):
        open_session(hub, unused_proof | {"address": new_identity.address})
    assert client.pull(DIGEST) == MODEL


def test_only_recipients_can_pull_until_artifact_is_shared(hub):
    bank_1, bank_2, bank_3, bank_4 = map(hub.create_client, (1, 2, 3, 4))
    with pytest.raises(errors.NotFoundError):
        bank_2.pull(DIGEST)
    assert bank_1.push(MODEL, [2]) == DIGEST
    assert bank_1.pull(DIGEST) == bank_2.pull(DIGEST) == MODEL
    with pytest.raises(errors.ForbiddenError, match="not a recipient"):
        bank_3.pull(DIGEST)
    bank_2.share(DIGEST, [3])
    bank_2.share(DIGEST, [4])
    assert bank_3.pull(DIGEST) == bank_4.pull(DIGEST) == MODEL
    assert len(hub.banks.ledger.state.challenge_responses) == 4


def test_forged_copy_does_not_hide_valid_copy(hub, banks):
    keys = {"bank-3": bytes.fromhex(banks.members[2].exchange_key)}
    forged_envelope = replace(Envelope.encrypt(b"forged", keys), digest=DIGEST).to_bytes()
    HttpClient(hub.url, token=open_session(hub, respond_to_challenge(hub, 1))).request(
        "PUT", f"/v1/artifacts/{DIGEST}", forged_envelope
    )
    with pytest.raises(errors.IntegrityError, match="does not match its digest"):
        hub.create_client(3).pull(DIGEST)
    hub.create_client(2).push(MODEL, [3])
    assert hub.create_client(3).pull(DIGEST) == MODEL


def test_pull_requires_signature_for_its_session_and_digest(hub, banks):
    hub.create_client(1).push(MODEL, [2])
    token = open_session(hub, respond_to_challenge(hub, 2))
    bank_2 = banks.members[1]

    def pull(signer, for_token=token, digest=DIGEST):
        statement = build_pull_statement(
            banks.ledger.state.domain, bank_2.address, for_token, digest, "bank-1"
        )
        request = {"sender": "bank-1", "signature": signer.sign(statement).signature.hex()}
        with pytest.raises(errors.FedledgerError):
            banks.ledger.relay(SignedStatement(statement, bytes.fromhex(request["signature"])))
        body = json.dumps(request).encode()
        return HttpClient(hub.url, token=token).request("POST", f"/v1/pulls/{DIGEST}", body)

    assert Envelope.from_bytes(pull(bank_2.signer)).digest == DIGEST
    for invalid_arguments in (
        (banks.members[0].signer,),
        (bank_2.signer, "other"),
        (bank_2.signer, token, "0" * 64),
    ):
        with pytest.raises(errors.ForbiddenError, match="not signed by bank-2"):
            pull(*invalid_arguments)


def test_artifact_routes_require_session(hub):
    for method, path in (("PUT", "artifacts"), ("GET", "artifacts"), ("POST", "pulls")):
        with pytest.raises(errors.UnauthenticatedError):
            HttpClient(hub.url).request_json(method, f"/v1/{path}/{DIGEST}", {})
    assert len(HttpClient(hub.url).request_json("GET", "/openapi.json")["paths"]) == 5


def test_hub_of_another_consortium_is_rejected(hub, chain):
    other_banks = chain.deploy_consortium(1)
    with pytest.raises(errors.ConflictError, match="another consortium"):
        HubClient(hub.url, other_banks.ledger, other_banks.members[0]).sign_in()


def test_hub_with_ldap_requires_listed_key(banks, tmp_path):
    with run_slapd(tmp_path / "slapd", keys=[banks.members[0].address.upper()]) as slapd:
        from fedledger_registry.ldap.client import LdapClient, LdapSettings

        file = tmp_path / "ldap.toml"
        file.write_text(f'url = "{slapd.url}"\nbase = "dc=bank,dc=test"\nca = "slapd/ca.pem"\n')
        with run_test_hub(banks, tmp_path, ldap=LdapClient(LdapSettings.load(file))) as hub:
            assert hub.create_client(1).push(MODEL, [2]) == DIGEST
            with pytest.raises(errors.ForbiddenError, match="does not list the key"):
                hub.create_client(2).pull(DIGEST)


def test_hub_command_keeps_artifacts_after_sigkill(banks, tmp_path):
    banks.consortium.save(tmp_path / "consortium.json")
    program = Path(sys.executable).with_name("fedledger")
    command = [program, "hub", "--consortium", "consortium.json", "--dir", "hub", "--port", "0"]
    for operation, expected in (
        (lambda client: client.push(MODEL, []), DIGEST),
        (lambda client: client.pull(DIGEST), MODEL),
    ):
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().split()[-1]
                assert operation(HubClient(url, banks.ledger, banks.members[0])) == expected
            finally:
                process.kill()
