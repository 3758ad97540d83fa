"""Comparing model families and hyperparameters, with one round for each plan, and plotting them."""

import time
from collections.abc import Callable, Iterable, Sequence
from textwrap import wrap
from typing import Self
from xml.etree.ElementTree import Element, SubElement, tostring

from pydantic import BaseModel

from fedledger.client import Client
from fedledger.output import escape_unprintable
from fedledger_node.schemas.evaluations import Curve, Estimate, Evaluation
from fedledger_node.schemas.rounds import RoundInfo, RoundRequest, Usage
from fedledger_registry.errors import FedledgerError

ProgressCallback = Callable[[RoundInfo], None]

# Dimensions of the plots, in SVG user units.
_NAME_COLUMN_WIDTH = 240
_COLUMN_WIDTH = 140
_ROW_HEIGHT = 84
_SPACING = 14

_FOREGROUND_COLOR = "#2b6cb0"
_BACKGROUND_COLOR = "#edf2f7"


class ConfusionMatrix(BaseModel):
    """The counts of true positives, false negatives, false positives and true negatives."""

    caught: int
    missed: int
    false_alerts: int
    passed: int
    """The number of legitimate rows without an alert."""


class HoldoutMetrics(BaseModel):
    """Metrics on the bank's holdout set, where each day's top `alerts_per_day` scores alert."""

    alerts_per_day: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    confusion: ConfusionMatrix
    average_precision: Estimate
    curve: Curve

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> Self:
        """Compute the metrics of the candidate version in `evaluation`."""
        holdout = evaluation.held_back
        at_budget = evaluation.candidate.at_budget
        false_alerts = at_budget.alerts - at_budget.caught
        passed = holdout.rows - holdout.frauds - false_alerts
        return cls(
            alerts_per_day=evaluation.budget.alerts_per_day,
            accuracy=(at_budget.caught + passed) / holdout.rows,
            precision=at_budget.precision,
            recall=at_budget.recall,
            f1=2 * at_budget.caught / (at_budget.alerts + holdout.frauds),
            confusion=ConfusionMatrix(
                caught=at_budget.caught,
                missed=holdout.frauds - at_budget.caught,
                false_alerts=false_alerts,
                passed=passed,
            ),
            average_precision=evaluation.candidate.average_precision,
            curve=evaluation.candidate.curve,
        )


class PlanResult(BaseModel):
    """The result of one plan. If `error` is set, the fields of the later steps are `None`."""

    name: str
    round: int | None = None
    version: int | None = None
    seconds: float | None = None
    """The time from the proposal to the version's publication."""
    usage: Usage | None = None
    quality: HoldoutMetrics | None = None
    error: str | None = None

    def get_metrics(self) -> dict[str, float | None]:
        """Return the metrics by column title, in display order."""
        quality = self.quality
        usage = self.usage
        return {
            "accuracy": quality.accuracy if quality else None,
            "precision": quality.precision if quality else None,
            "recall": quality.recall if quality else None,
            "F1": quality.f1 if quality else None,
            "average precision": quality.average_precision.value if quality else None,
            "seconds": self.seconds,
            "CPU seconds": usage.processor_seconds if usage else None,
            "memory MB": usage.peak_bytes / 1e6 if usage else None,
        }


def compare(
    client: Client,
    requests: Iterable[RoundRequest],
    create_progress_callback: Callable[[str], ProgressCallback | None] = lambda name: None,
) -> list[PlanResult]:
    """Run each request as a round, and evaluate its version on the bank's holdout set.

    Rounds run sequentially, so that each one's CPU time and memory are measured separately.

    Args:
        client: A client whose token may propose rounds and run evaluations.
        requests: The plans to compare.
        create_progress_callback: Called with each plan's name. It returns the callback for
            `Client.rounds.follow`, or `None`.

    Returns:
        One result for each request. A plan that fails has `error` set and does not stop the others.
    """
    results = []
    for request in requests:
        result = PlanResult(name=_format_plan_name(request))
        try:
            _run_plan(client, request, result, create_progress_callback(result.name))
        except FedledgerError as error:
            result.error = str(error)
        results.append(result)
    return results


def _run_plan(
    client: Client, request: RoundRequest, result: PlanResult, on_progress: ProgressCallback | None
) -> None:
    """Run and evaluate `request`, filling in `result` after each step."""
    start_time = time.monotonic()
    result.round = client.rounds.propose(request).id
    round_info = client.rounds.follow(result.round, on_progress)
    result.seconds = time.monotonic() - start_time
    result.version = round_info.version
    result.usage = round_info.usage
    assert round_info.version is not None
    result.quality = HoldoutMetrics.from_evaluation(
        client.evaluations.run(round_info.model, round_info.version)
    )


def _format_plan_name(request: RoundRequest) -> str:
    plan_fields = request.model_dump(
        include={"mode", "aggregation", "start"}, exclude_defaults=True
    )
    settings = ",".join(
        f"{key}={value}" for key, value in (plan_fields | request.parameters).items()
    )
    return f"{request.family}:{settings}" if settings else request.family


def plots(outcomes: Sequence[PlanResult]) -> bytes:
    """Plot the results of `compare`.

    Args:
        outcomes: The results, one for each row of the image.

    Returns:
        An SVG image with a bar for each metric, the precision-recall curve and the confusion
        matrix.
    """
    metrics_by_plan = [result.get_metrics() for result in outcomes]
    metric_names = list(PlanResult(name="").get_metrics())
    titles = [*metric_names, "precision by recall", "alert", "no alert"]
    width = _NAME_COLUMN_WIDTH + _COLUMN_WIDTH * len(titles)
    height = _ROW_HEIGHT * len(outcomes) + 3 * _SPACING
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.set("style", "font: 12px sans-serif")
    _add_rectangle(svg, 0, 0, width, height, "white")
    for column_index, title in enumerate(titles):
        x = _NAME_COLUMN_WIDTH + _COLUMN_WIDTH * column_index
        _add_text(svg, x, 20, title).set("font-weight", "bold")

    for row_index, (result, metrics) in enumerate(zip(outcomes, metrics_by_plan, strict=True)):
        group = SubElement(
            svg, "g", transform=f"translate(0 {_ROW_HEIGHT * row_index + 3 * _SPACING})"
        )
        for line_index, text in enumerate(wrap(result.name.replace(",", ", "), 30, max_lines=4)):
            _add_text(group, _SPACING, 32 + _SPACING * line_index, text)
        if result.quality is None:
            _add_text(group, _NAME_COLUMN_WIDTH, 32, "failed")
        else:
            _draw_curve_and_confusion_matrix(
                group, _NAME_COLUMN_WIDTH + _COLUMN_WIDTH * len(metric_names), result.quality
            )
        for column_index, name in enumerate(metric_names):
            if (value := metrics[name]) is not None:
                x = _NAME_COLUMN_WIDTH + _COLUMN_WIDTH * column_index
                scale_maximum = max(
                    1, *(plan_metrics[name] or 0 for plan_metrics in metrics_by_plan)
                )
                bar_width = _COLUMN_WIDTH - _SPACING
                filled_width = bar_width * value / scale_maximum
                _add_rectangle(group, x, 18, bar_width, 20, _BACKGROUND_COLOR)
                _add_rectangle(group, x, 18, filled_width, 20, _FOREGROUND_COLOR)
                _add_text(group, x, 52, format_metric(value))
    content: bytes = tostring(svg, "utf-8")
    return content


def format_metric(value: float) -> str:
    """Format `value` with four decimals if it is at most 1, and otherwise with one."""
    return f"{value:.4f}" if value <= 1 else f"{value:,.1f}"


def _draw_curve_and_confusion_matrix(group: Element, x: int, quality: HoldoutMetrics) -> None:
    width = _COLUMN_WIDTH - _SPACING
    height = _ROW_HEIGHT - _SPACING
    _add_rectangle(group, x, 0, width, height, _BACKGROUND_COLOR)
    curve = zip(quality.curve.recall, quality.curve.precision, strict=True)
    points = " ".join(
        f"{x + width * recall:.1f},{height * (1 - precision):.1f}" for recall, precision in curve
    )
    SubElement(group, "polyline", points=points, fill="none", stroke=_FOREGROUND_COLOR)

    counts = quality.confusion
    counts_by_class = {
        "frauds": (counts.caught, counts.missed),
        "legitimate": (counts.false_alerts, counts.passed),
    }
    for row_index, (name, class_counts) in enumerate(counts_by_class.items()):
        for column_index, count in enumerate(class_counts, 1):
            left = x + _COLUMN_WIDTH * column_index
            top = height / 2 * row_index
            cell = _add_rectangle(
                group, left, top, _COLUMN_WIDTH - 2, height / 2 - 2, _FOREGROUND_COLOR
            )
            cell.set("fill-opacity", f"{0.05 + 0.45 * count / sum(class_counts):.2f}")
            _add_text(group, left + 6, top + 21, f"{count:,} {name}")


def _add_rectangle(
    parent: Element, x: float, y: float, width: float, height: float, fill: str
) -> Element:
    geometry = {"x": x, "y": y, "width": width, "height": height}
    return SubElement(
        parent, "rect", {name: f"{value:.1f}" for name, value in geometry.items()}, fill=fill
    )


def _add_text(parent: Element, x: float, y: float, text: str) -> Element:
    element = SubElement(parent, "text", x=str(x), y=str(y))
    element.text = escape_unprintable(text)
    return element
