"""Run the `fedledger` command with the family and the route of release 1's `extending.md`.

That page tells a developer to edit the package. This script makes the same two edits at run time.
"""

import sys
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Request

from fedledger.cli.main import main
from fedledger_node.learning.families import FAMILIES, PREDICTORS
from tests.compatibility.documented_names import resolve_name

EXAMPLE_DIRECTORY = Path(__file__).parent / "release_1" / "examples"

# The example's route hides the built-in `POST /v1/rounds`, so only this bank gets it.
ROUTE_BANK = "west"


def register_family():
    namespace = {"__name__": __name__}
    exec((EXAMPLE_DIRECTORY / "extending_1.txt").read_text(), namespace)
    FAMILIES["scorecard"] = namespace["SCORECARD"]
    PREDICTORS["scorecard"] = namespace["Scorecard"]


def register_route():
    initialize = FastAPI.__init__
    namespace = {name: resolve_name(f":{name}") for name in ("Principal", "Role")}
    namespace |= {"Annotated": Annotated, "Request": Request}

    def initialize_with_route(app, *arguments, **options):
        initialize(app, *arguments, **options)
        exec((EXAMPLE_DIRECTORY / "extending_2.txt").read_text(), namespace | {"app": app})

    FastAPI.__init__ = initialize_with_route


if __name__ == "__main__":
    register_family()
    if ROUTE_BANK in sys.argv:
        register_route()
    main()
