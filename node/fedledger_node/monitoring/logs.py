"""The node's log: one JSON object on each line of standard error, with secrets redacted."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from pathlib import PurePath

from fedledger_node.access.tokens import TOKEN_PATTERN

_SECRET_PATTERN = re.compile(
    "|".join(
        [
            TOKEN_PATTERN.pattern,
            r"(?<=://)[^/\s]+(?=@)",  # The credentials in a URL.
            r"(?<=Bearer )\S+",
            r"(?<![\w.])\d(?:[ -]?\d){12,18}(?!\w)",  # A card number.
        ]
    )
)


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as JSON, with an exception's type and stack but not its message."""
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _SECRET_PATTERN.sub("[hidden]", record.getMessage().strip()),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # The message is omitted because a library's message can quote a customer's row.
            entry["error"] = type(error).__name__
            entry["stack"] = [
                f"{PurePath(*PurePath(frame.filename).parts[-3:])}:{frame.lineno} {frame.name}"
                for frame in traceback.extract_tb(error.__traceback__)
            ]
        return json.dumps(entry)


def configure_logging() -> None:
    """Send all log records and warnings of this process to standard error as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("fedledger_node").setLevel(logging.INFO)
