"""The names of the files that configure a Besu network."""

GENESIS_FILE = "genesis.json"
STATIC_NODES_FILE = "static-nodes.json"
PERMISSIONS_FILE = "permissions.toml"


def get_config_file_name(validator_name: str) -> str:
    """Return the name of the Besu configuration file for `validator_name`."""
    return f"besu-{validator_name}.toml"
