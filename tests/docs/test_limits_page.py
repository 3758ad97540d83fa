"""docs/limits.md lists every limit on input, with the value of its constant."""

import re
from importlib import import_module

from tests.support.markdown import PAGES
from tests.support.paths import PROJECT_ROOT

PACKAGES = [PROJECT_ROOT / name / f"fedledger_{name}" for name in ("registry", "node", "deploy")]
UNIT_BYTES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
ROWS = re.findall(
    r"^\|.*\| ([\d,]+)(?: (.)iB)? \| `([\w.]+)\.(\w+)` \|$",
    PAGES["limits"].read_text(),
    re.MULTILINE,
)
DOCUMENTED_CONSTANTS = {(module, name) for _, _, module, name in ROWS}

EXCLUDED_CONSTANTS = {
    # Derived from other constants.
    "MAX_BINS",
    "MAX_ENVELOPE_BYTES",
    "MAX_QUANTILE_SUMS",
    # Tolerances, sample sizes and retry settings, which do not limit input.
    "MAX_ATTEMPTS",
    "MAX_CLOCK_SKEW",
    "MAX_CLOCK_SKEW_SECONDS",
    "MAX_COMPARED_ROWS",
    "MAX_DEPTH_BITS",
    "MAX_FUTURE_SECONDS",
    "MAX_GAIN_MARGIN",
    "MAX_METRIC_MARGIN",
    "MAX_REPLAY_BYTES",
    "MAX_WEIGHT_DEVIATION",
    # Bounds of a plan's parameters.
    "MAX_BLUR",
    "MAX_DEPTH",
    # A dictionary of rates, which docs/encryption.md lists by route.
    "MAX_REQUESTS_PER_MINUTE",
    # A dictionary of bit lengths, which docs/encryption.md lists by degree.
    "MAX_MODULUS_BITS",
}


def list_max_constants():
    """Return the module and the name of every public `MAX_*` constant."""
    return {
        (".".join(file.relative_to(package).with_suffix("").parts), name)
        for package in PACKAGES
        for file in package.rglob("*.py")
        for name in re.findall(r"^(MAX_\w+)(?:: .+?)? = ", file.read_text(), re.MULTILINE)
    }


def test_documented_limits_are_unique_and_match_their_constants():
    assert len(DOCUMENTED_CONSTANTS) == len(ROWS) > 0
    for number, unit, module, name in ROWS:
        relative_path = f"{module.replace('.', '/')}.py"
        packages = [package for package in PACKAGES if (package / relative_path).is_file()]
        assert len(packages) == 1, module
        expected = int(number.replace(",", "")) * UNIT_BYTES[unit]
        assert getattr(import_module(f"{packages[0].name}.{module}"), name) == expected, name


def test_every_max_constant_is_documented_or_excluded():
    undocumented = list_max_constants() - DOCUMENTED_CONSTANTS
    assert {name for _, name in undocumented} == EXCLUDED_CONSTANTS
