"""The results as one HTML file with no scripts and no outside resources."""

import math
from collections.abc import Mapping
from typing import Any

import jinja2
from markupsafe import Markup

from opgauge.errors import printable
from opgauge.judge.comparison import Score
from opgauge.judge.evidence import LEVELS
from opgauge.report.summary import Section, Summary
from opgauge.report.text import case_text, figure, level_text, share_text

_LEVEL_NAMES = ["0", *(f"≤{edge:g}" if edge >= 1 else f"≤1/{1 / edge:g}" for edge in LEVELS[1:]), "more"]


def render_html(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opgauge.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "case_text": case_text,
        "figure": figure,
        "level_text": level_text,
        "share_text": share_text,
        "statistics": _statistics,
        "cells": _cells,
        "histograms": _histograms,
    }
    page = environment.get_template("report.html").render(
        summary=summary,
        environment=summary.environment,
        matrix={(section.op, section.backend): (i, section) for i, section in enumerate(summary.sections)},
        ops=dict.fromkeys(section.op for section in summary.sections),
        levels=_LEVEL_NAMES,
    )
    return printable(page)


def _statistics(score: Score) -> dict[str, Any]:
    flat: dict[str, Any] = {"bound_used": score.share, "relative_l2": score.relative_l2}
    for name, value in score.stats.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
    return {name: str(value) if isinstance(value, int) else figure(value) for name, value in flat.items()}


def _cells(score: Score) -> Markup:
    """Only numbers, and there are very many, so they skip the template."""
    return Markup("<td>" + "<td>".join(_statistics(score).values()))


def _histograms(section: Section) -> dict[str, list[tuple[int, float]]]:
    """For each output, the elements at each level and the height of its bar, on a log scale."""
    totals: dict[str, list[int]] = {}
    for result in section.results:
        for name, score in result.outputs.items():
            if score.histogram:  # which a file from an earlier release lacks
                so_far = totals.get(name, [0] * len(_LEVEL_NAMES))
                totals[name] = [a + b for a, b in zip(so_far, score.histogram, strict=True)]
    return {name: [(n, math.log1p(n) / math.log1p(max(*counts, 1))) for n in counts] for name, counts in totals.items()}
