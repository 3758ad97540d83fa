"""Compare a JSON value that release 1 returned with today's."""

import math

# These keys hold sentences, which a later release may reword.
PROSE_KEYS = {"reason", "cause", "outcome"}

# Scoring may use BLAS and `np.exp`, whose last bits depend on the processor.
RELATIVE_TOLERANCE = 1e-5


def find_differences(released, current, path=""):
    """Yield `(path, released, current)` for each changed or missing value. New keys are allowed."""
    match released, current:
        case dict(), dict():
            for key, value in released.items():
                if key not in current:
                    yield f"{path}.{key}", value, "missing"
                elif key not in PROSE_KEYS:
                    yield from find_differences(value, current[key], f"{path}.{key}")
        case list(), list() if len(released) == len(current):
            for index, pair in enumerate(zip(released, current, strict=True)):
                yield from find_differences(*pair, f"{path}[{index}]")
        case float(), float():
            if not math.isclose(released, current, rel_tol=RELATIVE_TOLERANCE):
                yield path, released, current
        case _ if released != current:
            yield path, released, current
