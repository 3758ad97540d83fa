"""Deploying a consortium's ledger contract on any chain."""

import secrets
from collections.abc import Sequence
from contextlib import closing

from pydantic import ValidationError

from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.identity import KeySigner, PublicIdentity
from fedledger_registry.ledger.abi import encode_deployment
from fedledger_registry.ledger.client import DELIVERY_BACKOFF, DELIVERY_TIMEOUT
from fedledger_registry.ledger.connection import ChainConnection
from fedledger_registry.ledger.consortium import Consortium, Predecessor, compute_consortium_id
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from fedledger_registry.retry import retry_call
from fedledger_registry.statements.values import ZERO_ADDRESS


def deploy(
    rpc_url: str,
    founders: Sequence[PublicIdentity],
    hub_url: str,
    hub_address: str,
    *,
    rpc_token: str | None = None,
    client_config: ClientConfig | None = None,
    payer: KeySigner | None = None,
    predecessor: Predecessor | None = None,
) -> Consortium:
    """Deploy the ledger contract. The deployer gains no privileges on it.

    Args:
        rpc_url: The chain's JSON-RPC endpoint, as the members reach it.
        founders: The first members, in the order of their ids.
        hub_url: The hub's URL, as the members reach it.
        hub_address: The address of the hub's signing key.
        rpc_token: The chain's bearer token.
        client_config: The TLS and proxy settings for the chain.
        payer: A funded account, for a chain that charges for gas.
        predecessor: The ledger that this one succeeds.

    Returns:
        The content of the consortium file.

    Raises:
        InvalidInputError: An argument is invalid, or the chain requires a payer.
        ConflictError: The creation transaction failed.
        UnavailableError: The chain cannot be reached, or rejected the transaction.
    """
    for attribute in ("name", "address"):
        if len({getattr(founder, attribute) for founder in founders}) < len(founders):
            raise InvalidInputError(f"Two founders have the same {attribute}.", "Check the cards.")
    salt = predecessor.salt if predecessor else secrets.token_hex(32)
    with closing(RpcProvider(rpc_url, client_config, token=rpc_token)) as rpc:
        connection = ChainConnection(rpc, payer)
        try:
            undeployed = Consortium(
                id=compute_consortium_id(salt, hub_address.lower(), tuple(founders)),
                salt=salt,
                founders=tuple(founders),
                hub_address=hub_address,
                hub_url=hub_url,
                rpc_url=rpc_url,
                rpc_token=rpc_token,
                chain_id=connection.chain_id,
                contract=ZERO_ADDRESS,
                deployment_block=0,
                predecessor=predecessor,
            )
        except ValidationError as error:
            raise InvalidInputError.from_validation_error("The consortium", error) from None
        code = encode_deployment(salt, undeployed.hub_address, founders)
        receipt = retry_call(
            lambda: connection.transact(None, code),
            retry_on=RpcError,
            should_retry=lambda error: isinstance(error, RpcError) and error.is_transient,
            backoff=DELIVERY_BACKOFF,
            timeout=DELIVERY_TIMEOUT,
        )
    if not int(receipt["status"], 16):
        raise ConflictError(
            "The transaction that creates the contract failed.",
            "Check the cards, and look the transaction up in the chain's log.",
        )
    deployment = {
        "contract": receipt["contractAddress"].lower(),
        "deployment_block": int(receipt["blockNumber"], 16),
    }
    return undeployed.model_copy(update=deployment)


def get_successor_parameters(evidence: bytes) -> tuple[list[PublicIdentity], str, Predecessor]:
    """Verify `evidence`, and return the founders, hub address and predecessor of its successor.

    A majority has attested the evidence, so the old chain need not be available.
    """
    from fedledger_registry.evidence.verify import verify

    state = verify(evidence).state
    founders = [
        PublicIdentity(name=member.name, address=member.address, exchange_key=member.exchange_key)
        for member in state.members.values()
        if member.is_active
    ]
    nonce = secrets.token_hex(32)
    predecessor = Predecessor(id=state.domain.consortium, head=state.head, nonce=nonce)
    return founders, state.hub.address, predecessor
