"""The example family and the example route of docs/extending.md."""

import inspect
import re

import pytest
from fastapi import FastAPI

from fedledger_node.learning.families import FAMILIES, PREDICTORS
from tests.node.learning import test_conformance as conformance
from tests.support.markdown import list_code

CONFORMANCE_TESTS = [name for name in vars(conformance) if re.match("test_(?!averaging)", name)]


@pytest.fixture(scope="module", autouse=True)
def register_scorecard():
    namespace = {"__name__": __name__}
    exec(list_code("extending", "python")[0], namespace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "scorecard", namespace["SCORECARD"])
        patch.setitem(PREDICTORS, "scorecard", namespace["Scorecard"])
        yield


@pytest.mark.parametrize("name", CONFORMANCE_TESTS)
def test_scorecard_conforms_in_joint_mode(name, request):
    conformance_test = getattr(conformance, name)
    fixture_names = list(inspect.signature(conformance_test).parameters)[2:]
    conformance_test("scorecard", "joint", *map(request.getfixturevalue, fixture_names))


def test_example_route_is_guarded_and_has_its_explicit_name():
    namespace = {}
    exec(list_code("extending", "python")[1], namespace)
    app = FastAPI()
    app.include_router(namespace["create_router"]({}))

    operation = app.openapi()["paths"]["/v1/reviews/{round_id}"]["put"]
    assert operation["operationId"].startswith("review_round")
    assert operation["security"] == [{"token": []}]
