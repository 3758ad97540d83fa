"""The names of the files in an evidence archive. They are part of its signed format."""

MANIFEST_FILE = "manifest.json"
STATEMENTS_FILE = "statements.jsonl"
SEAL_FILE = "seal.jsonl"
MODEL_CARD_FILE = "model-card.md"
MODELS_PREFIX = "models/"


def get_model_file_name(digest: str) -> str:
    """Return the name of the model file whose SHA-256 is `digest`."""
    return MODELS_PREFIX + digest


def get_policy_file_name(agreement_id: int) -> str:
    """Return the name of the file that holds the policy of the agreement `agreement_id`."""
    return f"agreements/{agreement_id}.json"
