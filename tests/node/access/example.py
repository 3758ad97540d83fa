"""A small application with the access routes, and one guarded route for each role."""

from contextlib import closing, contextmanager
from typing import Annotated

from fedledger_node.access.guard import install_guard, require
from fedledger_node.access.service import AccessControl
from fedledger_node.api.access import create_router
from fedledger_node.schemas.access import Principal, Role
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.http.app import create_app
from tests.support.serving import serve_in_thread


@contextmanager
def run_example_node(directory, sign_in_settings=None):
    """Serve the application from `directory`, and yield its URL and its `AccessControl`."""
    app = create_app("Example")
    with closing(AccessControl(NodeDirectory(directory), sign_in_settings)) as access:
        install_guard(app, access, read_only=["/scorer"])
        app.include_router(create_router(access))
        for role in Role:

            @app.post(f"/{role}")
            async def get_person(principal: Annotated[Principal, require(role)]) -> str:
                return principal.person

        with serve_in_thread(app) as url:
            yield url, access


def read_access_database_bytes(directory):
    """Return the content of the access database in `directory`, with its write-ahead log."""
    return b"".join(path.read_bytes() for path in directory.glob("access.sqlite*"))
