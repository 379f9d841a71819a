"""Judges plain functions on a spec's cases in this process, with one reference for all of them. Only values count."""

import collections

import numpy as np

from opgauge import Contract
from opgauge.backend import marks_of
from opgauge.cases.fitting import fit
from opgauge.cases.selection import choose_cases
from opgauge.judge.reference import ReferenceCall, as_outputs
from opgauge.judge.truth import Truth
from opgauge.judge.verdict import OutputJudge
from opgauge.spec.functions import parameters_of
from opgauge.user_imports import import_file


def kernels_in(path, op=None):
    """The variants of a kernel file, by their functions' names, without those that write into memory."""
    found = {name: value for name, value in vars(import_file(path)).items() if "__" in name.strip("_")}
    of_op = {name: kernel for name, kernel in found.items() if op in (None, name.partition("__")[0])}
    return {name: kernel for name, kernel in of_op.items() if "out" not in parameters_of(kernel)}


def contract_of(kernel):
    return next(iter(marks_of(kernel).values()), None) or Contract()


def status_of(verdict):
    return "fail" if verdict.faults else "inconclusive" if verdict.is_inconclusive else "pass"


def cases_of(op, keep=lambda case: True):
    """The smallest first."""
    cases = [case for case in choose_cases([op]) if case.is_substantial and keep(case)]
    return sorted(cases, key=lambda case: case.elements)


def outputs_of(kernel, call):
    op = call.op
    names = contract_of(kernel).output_names(op)
    with np.errstate(all="ignore"):
        result = as_outputs(kernel(*call.given, **call.attributes), len(names))
    given = dict(zip(names, map(np.asarray, result), strict=True))
    return [given.get(output.name) for output in op.outputs]


def verdicts(op, kernels, cases, seed=0, level=None, until_failure=False):
    """For each kernel's name, its verdict on each case that it takes: at its own level, unless one is given."""
    found = collections.defaultdict(dict)
    waiting = dict(kernels)
    for case in cases:
        judges = {}
        for name, kernel in list(waiting.items()):
            contract = contract_of(kernel)
            if isinstance(fitted := fit(op, case, [contract]), str):
                continue
            if (key := repr(fitted.moved)) not in judges:
                judges[key] = _judge(op, fitted.case, seed)
            try:
                outputs = outputs_of(kernel, judges[key].truth.call)
            except NotImplementedError:
                continue
            found[name][case.id] = judges[key].judge(outputs, level or contract.level)
            if until_failure and found[name][case.id].faults:
                del waiting[name]
    return {name: found[name] for name in kernels}


def failures(by_case):
    return {case: verdict.fault.reason for case, verdict in by_case.items() if verdict.faults}


def _judge(op, case, seed):
    inputs = case.draw(case.generator(seed))
    truth = Truth(ReferenceCall(op, inputs, case.attributes), case.sample)
    return OutputJudge(op, inputs, case.attributes, case.gates, truth)
