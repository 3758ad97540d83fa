"""Routes for scoring homomorphically encrypted rows, which the node cannot read."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Request, Response

from fedledger_node.access.guard import require
from fedledger_node.api.parameters import BINARY_MEDIA_TYPE
from fedledger_node.schemas.access import Principal, Role
from fedledger_node.schemas.encrypted import KeysInfo, Layout, Offer
from fedledger_node.serving.encrypted.service import EncryptedScoringService

ENCRYPTED_PATH = "/v1/encrypted/"
_BINARY = {"content": {BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}

ScorerPrincipal = Annotated[Principal, require(Role.SCORER)]


def create_router(service: EncryptedScoringService) -> APIRouter:
    """Return the routes under `/v1/encrypted`."""
    router = APIRouter(prefix=ENCRYPTED_PATH.rstrip("/"), tags=["encrypted scoring"])

    @router.get("/{model}", name="get_offer")
    def describe_model(principal: ScorerPrincipal, model: str) -> Offer:
        """Return the served version's feature pipeline and CKKS parameters, without its weights."""
        return service.describe_model(principal, model)

    @router.post("/{model}/keys", name="add_keys", openapi_extra={"requestBody": _BINARY})
    async def add_keys(
        principal: ScorerPrincipal, model: str, digest: str, request: Request
    ) -> KeysInfo:
        """Upload the caller's public evaluation keys for the version with this digest."""
        service.consume_rate_limit(principal, "keys")
        content = await request.body()
        return await to_thread.run_sync(service.add_keys, principal, model, digest, content)

    @router.post(
        "/{model}/scores",
        name="score_encrypted",
        response_class=Response,
        responses={200: _BINARY},
        openapi_extra={"requestBody": _BINARY},
    )
    async def score_encrypted(
        principal: ScorerPrincipal, model: str, keys: str, layout: Layout, request: Request
    ) -> Response:
        """Score encrypted features, and return the encrypted log-odds."""
        service.consume_rate_limit(principal, layout)
        content = await request.body()
        scores = await to_thread.run_sync(service.score, principal, model, keys, layout, content)
        return Response(scores, media_type=BINARY_MEDIA_TYPE)

    return router
