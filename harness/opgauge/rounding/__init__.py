"""How far rounding can move a result, found by running its formula again with an error added at every step.

levels.py      the precision levels that a kernel can declare
arithmetic.py  the error of each kind of step at each level: the one model
directions.py  which way each error goes
traced.py      an array that does NumPy's steps in that arithmetic, with sums.py and products.py for the long ones
formula.py     runs a plain NumPy function on such arrays, with namespace.py for the libraries that it calls
torch_run.py   runs a PyTorch function in that arithmetic, with torch_steps.py for each kind of its steps
ranking.py     the orders that near-ties allow
tally.py       what a run was made of, and what it cost
noise.py       many runs, as the reach of each output element
"""
