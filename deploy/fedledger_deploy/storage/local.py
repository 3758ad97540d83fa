"""The paths in the directory of a consortium whose processes all run on this machine."""

from pathlib import Path


class LocalConsortiumDirectory:
    """The paths under `path`. Creating this object accesses no file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.consortium_file = path / "consortium.json"
        self.chain_directory = path / "chain"
        self.hub_directory = path / "hub"

    def get_node_directory(self, member_name: str) -> Path:
        """Return the data directory of the node of `member_name`."""
        return self.path / member_name

    def get_log_file(self, process_name: str) -> Path:
        """Return the file that receives the output of the chain, the hub or a member's node."""
        return self.path / f"{process_name}.log"
