"""Generate Statements.sol, and compile the ABI and bytecode that ship in the package.

Run it from the project's root, after `npm ci`. With `--check` it writes nothing, and fails if the
generated source or the artifact is stale, or if Hardhat produces different bytecode.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import solcx

from fedledger_deploy.contracts.generate import generate_statements_source

_SOURCE_DIRECTORY = Path("contracts")
_LEDGER_SOURCE = "contracts/Ledger.sol"
_ARTIFACT = Path("registry/fedledger_registry/ledger/contract.json")
_HARDHAT_ARTIFACT = Path("build/hardhat/artifacts/contracts/Ledger.sol/Ledger.json")


def read_sources() -> dict[str, str]:
    """Return the text of each Solidity file, by its path from the project's root."""
    return {str(path): path.read_text() for path in _SOURCE_DIRECTORY.glob("*.sol")}


def compile_ledger(sources: Mapping[str, str]) -> dict[str, Any]:
    """Compile the `Ledger` contract with the project's compiler and settings.

    Args:
        sources: The Solidity files, as `read_sources` returns them.

    Returns:
        The artifact, with the keys `abi` and `bytecode`.

    Raises:
        SystemExit: The compiler reported a warning.
        solcx.exceptions.SolcError: The compiler reported an error.
    """
    settings = json.loads((_SOURCE_DIRECTORY / "settings.json").read_text())
    output_selection = {_LEDGER_SOURCE: {"Ledger": ["abi", "evm.bytecode.object"]}}
    output = solcx.compile_standard(
        {
            "language": "Solidity",
            "sources": {path: {"content": source} for path, source in sources.items()},
            "settings": settings | {"outputSelection": output_selection},
        },
        solc_binary=(_SOURCE_DIRECTORY / "solc.js").resolve(),
    )
    if warnings := output.get("errors"):
        sys.exit("\n".join(warning["formattedMessage"] for warning in warnings))
    ledger = output["contracts"][_LEDGER_SOURCE]["Ledger"]
    return {"abi": ledger["abi"], "bytecode": "0x" + ledger["evm"]["bytecode"]["object"]}


def main() -> None:
    """Write the generated files or, with `--check`, verify that they are current."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="verify instead of writing")
    check_only = parser.parse_args().check

    def write_or_check(path: Path, content: str) -> None:
        if not check_only:
            path.write_text(content)
        elif path.read_text() != content:
            sys.exit(f"{path.name} is stale. Run: python -m fedledger_deploy.contracts.build")

    write_or_check(_SOURCE_DIRECTORY / "Statements.sol", generate_statements_source())
    artifact = compile_ledger(read_sources())
    write_or_check(_ARTIFACT, json.dumps(artifact, indent=1) + "\n")
    if check_only:
        subprocess.run(["npm", "run", "--silent", "compile"], check=True)
        if json.loads(_HARDHAT_ARTIFACT.read_text())["bytecode"] != artifact["bytecode"]:
            sys.exit("Hardhat and py-solc-x produce different bytecode.")


if __name__ == "__main__":
    main()
