"""Routes for a bank's own versions, and for shared hyperparameters."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request

from fedledger_node.api.models import describe_version
from fedledger_node.api.parameters import APPROVER, BINARY_MEDIA_TYPE, TRAINER, VIEWER, PathName
from fedledger_node.local.trials import TrialService
from fedledger_node.local.versions import LocalVersionService
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.local import (
    ImportRequest,
    LocalInfo,
    LocalRequest,
    TrialInfo,
    TrialRequest,
)
from fedledger_node.schemas.models import VersionInfo
from fedledger_node.storage.uploads import UploadStore
from fedledger_node.versions.store import VersionStore
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.names import require_distinct_name

MODEL_FILES_PATH = "/v1/model-files/"
_MODEL_PATH = "/v1/models/{model}"


def create_router(
    ledger: Ledger,
    watcher: LedgerWatcher,
    versions: VersionStore,
    local_versions: LocalVersionService,
    trials: TrialService,
    uploads: UploadStore,
) -> APIRouter:
    """Return the routes under `/v1/model-files`, and the local ones under `/v1/models/{model}`."""
    router = APIRouter(tags=["local models"])

    @router.post(
        MODEL_FILES_PATH + "{model}",
        name="register_file",
        status_code=201,
        dependencies=TRAINER,
        openapi_extra={"requestBody": {"required": True, "content": {BINARY_MEDIA_TYPE: {}}}},
    )
    def register_file(
        model: PathName, content: Annotated[bytes, Depends(_read_body)]
    ) -> VersionInfo:
        """Register a Fedledger model file as a local version. Only its digest goes on the chain."""
        require_distinct_name("model", model, ledger.state.models)
        version = local_versions.register_file(model, content)
        return describe_version(ledger.state, versions, version)

    @router.post(
        _MODEL_PATH + "/versions", name="train_alone", status_code=201, dependencies=TRAINER
    )
    def train_version(model: PathName, request: LocalRequest) -> LocalInfo:
        """Train on this bank's rows, and register the result. Only its digest goes on the chain."""
        require_distinct_name("model", model, watcher.fetch_latest_state().models)
        version, candidates = local_versions.train_version(model, request)
        info = describe_version(ledger.state, versions, version)
        return LocalInfo(**dict(info), search=candidates)

    @router.post(
        _MODEL_PATH + "/imports", name="import_xgboost", status_code=201, dependencies=TRAINER
    )
    def import_xgboost(model: PathName, request: ImportRequest) -> VersionInfo:
        """Register an uploaded XGBoost model as a local version."""
        watcher.fetch_latest_state()
        path = uploads.get_path(request.batch, request.file)
        info = register_file(model, local_versions.convert_xgboost(path, request))
        uploads.delete_batch(request.batch)
        return info

    @router.put(
        _MODEL_PATH + "/versions/{number}/hyperparameters",
        name="share_hyperparameters",
        dependencies=APPROVER,
    )
    def publish_hyperparameters(model: str, number: int) -> VersionInfo:
        """Record a local version's hyperparameters on the chain permanently, for others to try."""
        version = watcher.fetch_latest_state().get_version(model, number)
        local_versions.share_hyperparameters(version)
        return describe_version(ledger.state, versions, ledger.state.get_version(model, number))

    @router.post(
        _MODEL_PATH + "/versions/{number}/trial", name="try_hyperparameters", dependencies=TRAINER
    )
    def run_trial(model: str, number: int, request: TrialRequest) -> TrialInfo:
        """Train with another member's hyperparameters, and report on the chain if they helped."""
        version = watcher.fetch_latest_state().get_version(model, number)
        return trials.run_trial(version, request.dataset, local_versions.resolve_task(request))

    @router.get(_MODEL_PATH + "/versions/{number}/trial", name="get_trial", dependencies=VIEWER)
    def get_trial(model: str, number: int) -> TrialInfo:
        """Return this bank's result with the version's shared hyperparameters."""
        return trials.get_result(watcher.fetch_latest_state().get_version(model, number))

    return router


async def _read_body(request: Request) -> bytes:
    """As a dependency, it reads the body only after the route guard has accepted the caller."""
    return await request.body()
