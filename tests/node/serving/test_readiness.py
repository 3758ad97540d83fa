"""The readiness rules, for states that take long to reach on a real node."""

from types import SimpleNamespace

import pytest

from fedledger_node.monitoring.readiness import ReadinessCheck
from fedledger_node.serving.preloading import ModelPreloader
from fedledger_registry.errors import ConflictError


class FakeServing:
    """Stands in for the version selector and the deployment cache."""

    def __init__(self):
        self.statuses = {}
        self.active_models = set()
        self.deployed_models = set()
        self.broken_models = set()

    def serve(self, model, version=1, stopped=False):
        default = model == "default"
        self.statuses[model] = SimpleNamespace(
            model=model, version=version, stopped=stopped, default=default
        )

    def list_statuses(self):
        return list(self.statuses.values())

    def list_served_models(self):
        return [status.model for status in self.list_statuses() if status.version]

    def list_active_models(self):
        return self.active_models

    def find_ready(self, model):
        return model if model in self.deployed_models else None

    def refresh(self, model):
        if model in self.broken_models:
            raise ConflictError("The model cannot be loaded.")
        self.active_models.add(model)
        self.deployed_models.add(model)


@pytest.fixture
def node():
    serving = FakeServing()
    serving.preloader = ModelPreloader(serving, serving, has_scorer_token=lambda: False)
    store = SimpleNamespace(is_writable=lambda: True)
    serving.find_failure = ReadinessCheck(serving, serving, serving.preloader, store).find_failure
    assert serving.find_failure() == "no_model"
    serving.serve("default")
    assert serving.find_failure() == "not_loaded"
    serving.preloader.preload_models()
    assert serving.find_failure() is None
    return serving


def test_unused_model_does_not_affect_readiness(node):
    node.serve("new")
    node.broken_models.add("new")
    node.preloader.preload_models()
    assert node.find_failure() is None


def test_swap_keeps_readiness_unless_the_new_version_fails_to_load(node):
    node.deployed_models.clear()
    assert node.find_failure() is None
    node.broken_models.add("default")
    with pytest.raises(ConflictError):
        node.preloader.refresh_models()
    assert node.find_failure() == "not_loaded"


def test_used_model_without_a_version_fails_readiness_unless_it_was_stopped(node):
    node.serve("second")
    node.preloader.preload_models()
    node.serve("second", version=None)
    assert node.find_failure() == "no_model"
    node.serve("second", version=None, stopped=True)
    assert node.find_failure() is None
    node.serve("default", version=None, stopped=True)
    assert node.find_failure() == "no_model"
