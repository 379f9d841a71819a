"""A verdict with no spec: from a function and one example call to a spec, and through the usual run from there.

call.py        the example call as flat arrays and attributes, with libraries.py for NumPy and PyTorch
sizes.py       which axes go together and can change, with size_formulas.py for the sizes of the outputs
data.py        which data each input can take
study.py       what the reference shows of its cost and of the data that it takes
definition.py  the functions that the spec names: its reference, its distributions and its check
spec_text.py   the spec itself
budget.py      which of its cases there is time for
candidate.py   the function under test, as a backend
runner.py      runs the cases in which the reference itself is sound
session.py     all of that in order
api.py         `opgauge.check`
export.py      writes a spec out
files.py       `opgauge check`, with problems.py to load its files
locate.py      `opgauge.locate`
"""
