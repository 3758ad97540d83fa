"""Seeded mutation of bytes, JSON documents and arrays, and a fuzzing loop."""

import copy
import os
import random
import traceback
from collections import Counter

import numpy as np

from fedledger_registry.errors import FedledgerError

CASE_MULTIPLIER = int(os.environ.get("FEDLEDGER_FUZZ", "1"))
"""Multiplies the number of cases. A larger run begins with the cases of a smaller one."""

INTEGERS = [0, 1, -1, 2, 127, 128, 255, 65_536, 2**31 - 1, 2**31, 2**32, 2**63, -(2**63), 10**40]
FLOATS = [0.0, -0.0, 0.5, 1e-320, 1e-30, 1e14, -1e14, 1e29, 1e308, float("nan"), float("inf")]
STRINGS = ["", " ", "*", "^.*$", "a" * 300, "\0", "\ud800", "é", "../x", "0s", "9999999d", "0" * 64]
EDGE_VALUES = [None, True, False, [], {}, [[]], {"": None}, *INTEGERS, *FLOATS, *STRINGS]
DTYPES = [np.bool_, np.uint8, np.int8, np.int32, np.int64, np.uint64, np.float16, np.float32, float]


def run_fuzz_cases(target, case_count):
    """Call `target(rng)` with `case_count` seeds, and return the count of each outcome.

    Each call must return, or raise a `FedledgerError` whose status is not 500.
    """
    outcomes = Counter()
    crashes = {}
    for seed in range(case_count * CASE_MULTIPLIER):
        try:
            target(random.Random(seed))
            outcomes["accepted"] += 1
        except FedledgerError as error:
            assert error.status != 500, seed
            outcomes["rejected"] += 1
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            crashes.setdefault(
                (frame.filename, frame.lineno), f"seed {seed}: {traceback.format_exc(-4)}"
            )
    print(dict(outcomes))
    assert not crashes, "\n".join(crashes.values())
    return outcomes


def mutate_bytes(rng, content, prefix_length=None):
    """Return `content` with a few mutations, which start in its first `prefix_length` bytes."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset = rng.randrange(min(prefix_length or len(content), len(content)) or 1)
        size = rng.choice([1, 1, 2, 4, 8])
        match rng.randrange(8):
            case 0:
                del content[offset:]
            case 1:
                del content[offset : offset + size]
            case 2:
                content[offset:offset] = rng.randbytes(size)
            case 3:
                content[offset : offset + size] = rng.choice([b"\0", b"\xff", b"\x7f", b"9"]) * size
            case 4:
                content[offset : offset + size] = rng.randbytes(size)
            case _ if content:
                content[offset] ^= 1 << rng.randrange(8)
    return bytes(content)


def mutate_document(rng, document):
    """Return a copy of `document` with one or two values deleted, duplicated or replaced."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 1, 2])):
        locations = list(_iterate_locations(root))
        # The key name is drawn first, so that one long list does not receive most mutations.
        name = rng.choice(sorted({name for name, _, _ in locations}))
        _, parent, key = rng.choice([location for location in locations if location[0] == name])
        value = parent[key]
        _, source_parent, source_key = rng.choice(locations)
        match rng.randrange(7):
            case 0 if parent is not root:
                del parent[key]
            case 1 if isinstance(parent, list) and parent is not root:
                parent.insert(key, copy.deepcopy(value))
            case 2:
                parent[key] = copy.deepcopy(source_parent[source_key])
            case 3 | 4 if isinstance(value, int | float):
                parent[key] = rng.choice([value + 1, value - 1, -value, *INTEGERS, *FLOATS])
            case 3 | 4 if isinstance(value, str):
                values = (container[index] for _, container, index in locations)
                strings = [candidate for candidate in values if isinstance(candidate, str)]
                parent[key] = rng.choice(rng.choice([strings, strings, STRINGS]))
            case _:
                parent[key] = copy.deepcopy(rng.choice(EDGE_VALUES))
    return root[0]


def _iterate_locations(parent, parent_name=""):
    """Yield the key name, the container and the key of every value beneath `parent`."""
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        name = key if isinstance(key, str) else f"{parent_name}[]"
        yield name, parent, key
        if isinstance(value, dict | list):
            yield from _iterate_locations(value, name)


def mutate_arrays(rng, arrays):
    """Return a copy of the dictionary `arrays` with a changed key set, dtype, shape or value."""
    arrays = dict(arrays)
    name = rng.choice(sorted(arrays))
    array = arrays[name].copy()
    flat = array.reshape(-1)
    other_array = arrays[rng.choice(sorted(arrays))]
    with np.errstate(all="ignore"):
        match rng.randrange(12):
            case 0:
                del arrays[name]
                return arrays
            case 1:
                array = array.astype(rng.choice(DTYPES))
            case 2:
                array = rng.choice([flat[:-1], flat[:0], np.tile(flat, 2), array[None], array.T])
            case 3:
                array = other_array
            case 4:
                return {key: np.atleast_1d(values)[:0] for key, values in arrays.items()}
            case 5:
                flat[:] = np.array(rng.choice(FLOATS)).astype(array.dtype)
            case _ if flat.size:
                index = rng.randrange(flat.size)
                current = float(flat[index])
                plausible_values = [current + 1, current - 1, float(rng.choice(flat)), index]
                candidates = rng.choice([plausible_values, plausible_values, INTEGERS, FLOATS])
                flat[index] = np.array(float(rng.choice(candidates))).astype(array.dtype)
    return arrays | {name: array}
