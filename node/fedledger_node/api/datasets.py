"""Routes for uploads and data sets."""

from collections.abc import Callable
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Request

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.access.guard import require
from fedledger_node.api.parameters import BINARY_MEDIA_TYPE, TRAINER, VIEWER, PathName
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.schema import RAW_COLUMN_PREFIX
from fedledger_node.datasets.scoring_changes import ScoringReader
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.task import Task
from fedledger_node.schemas.access import Principal, Role
from fedledger_node.schemas.datasets import DatasetInfo, DatasetRequest, LabelsRequest
from fedledger_node.storage.uploads import UploadStore

UPLOADS_PATH = "/v1/uploads/"
_BINARY_BODY = {"requestBody": {"content": {BINARY_MEDIA_TYPE: {"schema": {"type": "string"}}}}}


def create_router(
    datasets: DatasetService,
    uploads: UploadStore,
    list_scoring_readers: Callable[[str], list[ScoringReader]],
) -> APIRouter:
    """Return the routes under `/v1/uploads` and `/v1/datasets`.

    Args:
        datasets: The node's data sets.
        uploads: The store of uploaded files.
        list_scoring_readers: Returns the served versions that read the named data set.
    """
    router = APIRouter(tags=["data"])

    @router.put(
        UPLOADS_PATH + "{batch}/{name}",
        name="upload",
        status_code=204,
        dependencies=TRAINER,
        openapi_extra=_BINARY_BODY,
    )
    async def upload_file(request: Request, batch: str, name: str) -> None:
        """Upload one file into a batch with any name. Unused uploads are deleted after a day."""
        with uploads.open_for_writing(batch, name) as file:
            async for chunk in request.stream():
                await to_thread.run_sync(file.write, chunk)

    @router.put("/v1/datasets/{name}", name="register_dataset")
    def register_dataset(
        name: PathName,
        request: DatasetRequest,
        principal: Annotated[Principal, require(Role.TRAINER)],
    ) -> DatasetInfo:
        """Create a snapshot from uploaded files. Later rounds on this data set use it.

        Changing how a served model's transactions are parsed also needs the role `approver`.
        """
        with uploads.consume(request.batch, request.files) as files:
            readers = [] if principal.has_role(Role.APPROVER) else list_scoring_readers(name)
            label_files = datasets.list_label_files(name)
            datasets.register(name, files, _parse_mapping(request), readers)
        kept_digests = {file.digest for file in datasets.list_label_files(name)}
        dropped_names = [file.name for file in label_files if file.digest not in kept_digests]
        if dropped_names:
            add_audit_detail(f"dropped the late labels of {', '.join(dropped_names)}")
        info = _describe_dataset(datasets, name)
        return info.model_copy(update={"dropped_label_files": dropped_names})

    @router.post("/v1/datasets/{name}/labels", name="add_labels", dependencies=TRAINER)
    def add_labels(name: PathName, request: LabelsRequest) -> DatasetInfo:
        """Create a snapshot of the data set with the late labels in uploaded files."""
        with uploads.consume(request.batch, request.files) as files:
            mapping = _parse_mapping(request)
            datasets.add_labels(name, files, Task.from_toml(request.task), mapping)
        return _describe_dataset(datasets, name)

    @router.get("/v1/datasets", name="list_datasets", dependencies=VIEWER)
    def list_datasets() -> list[DatasetInfo]:
        """List the data sets, sorted by name."""
        return [_describe_dataset(datasets, name) for name in datasets.list_names()]

    return router


def _parse_mapping(request: DatasetRequest) -> Mapping | None:
    return None if request.mapping is None else Mapping.from_toml(request.mapping)


def _describe_dataset(datasets: DatasetService, name: str) -> DatasetInfo:
    newest = datasets.get_newest_snapshot(name)
    transactions = datasets.get_transaction_snapshot(name)
    return DatasetInfo(
        name=name,
        snapshot=newest.digest,
        commitment=newest.commitment,
        created=newest.created,
        files=[file.name for file in transactions.files],
        signed=all(file.signature for file in (*transactions.files, *newest.files)),
        mapping=transactions.mapping.to_toml() if transactions.mapping != Mapping() else None,
        rows=transactions.rows,
        columns=[
            column for column in transactions.columns if not column.startswith(RAW_COLUMN_PREFIX)
        ],
        label_files=[file.name for file in newest.files if newest.parent],
        labels=newest.rows if newest.parent else 0,
        unmatched_labels=newest.unmatched,
    )
