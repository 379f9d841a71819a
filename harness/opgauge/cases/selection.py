"""Choosing cases: by suite, operation and dtype, and by a `-k` expression as pytest reads one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from opgauge.cases.automatic.suites import LARGE
from opgauge.cases.case import Case
from opgauge.cases.expand import benchmarks_of, cases_of, large_cases_of
from opgauge.dtypes import DTYPES
from opgauge.errors import SetupError, unknown
from opgauge.spec.document import Place
from opgauge.spec.grammar import Expression
from opgauge.spec.model import Operation

Cases = Callable[[Operation], list[Case]]


def choose_operations(operations: Mapping[str, Operation], names: Collection[str]) -> list[Operation]:
    for name in names:
        if name not in operations:
            raise SetupError(unknown("operation", name, operations))
    return [op for name, op in operations.items() if not names or name in names]


def choose_cases(
    ops: Collection[Operation], suite: str = "default", dtypes: Collection[str] = (), among: Cases | None = None
) -> list[Case]:
    """The suite `all` is every conformance case but the `large` ones, and `benchmark` is the benchmark workloads.

    `among` gives other cases to choose from.
    """
    dtypes = [dtype.lower() for dtype in dtypes]
    for dtype in dtypes:
        if dtype not in DTYPES:
            raise SetupError(unknown("dtype", dtype, DTYPES))
    cases = [case for op in ops for case in (among or (benchmarks_of if suite == "benchmark" else cases_of))(op)]
    if suite == LARGE and not among:
        cases += [case for op in ops for case in large_cases_of(op)]
    suites = dict.fromkeys(["default", *(case.suite for case in cases), "extreme", LARGE, "all", "benchmark"])
    if suite not in suites and not among:
        raise SetupError(unknown("suite", suite, suites))
    return [
        case for case in cases if suite in (case.suite, "all", "benchmark") and (not dtypes or case.dtype in dtypes)
    ]


def pair_id(case: str, backend: str) -> str:
    """The name of one case on one backend: what `-k` searches, and pytest's id."""
    return f"{case}-{backend}"


def narrowed[T](keyword: str, matches: Sequence[T], ids: Callable[[T], Collection[str]]) -> Sequence[T]:
    """A whole id means that case alone, though `softmax/...` is also a part of `log_softmax/...`."""
    return [match for match in matches if keyword.strip() in ids(match)] or matches


def keyword_filter(text: str) -> Callable[[str], bool]:
    """Words match anywhere in an id, whatever their capitals, and combine with `and`, `or`, `not` and brackets."""
    words: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        if match[0] in ("and", "or", "not"):
            return match[0]
        words[name := f"w{len(words)}"] = match[0].lower()
        return name

    formula = re.sub(r"[^\s()]+", placeholder, text).strip() or "true"
    try:
        # A spec's limit would refuse a list of some forty words, and these have no arithmetic that could take long.
        condition = Expression(formula, Place("-k", 1), limit=len(formula))
    except SetupError:
        raise SetupError(f"-k {text!r}: expected words joined by 'and', 'or' and 'not'") from None
    return lambda id: bool(condition({name: word in id.lower() for name, word in words.items()}))
