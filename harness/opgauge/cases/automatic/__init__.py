"""The cases that every spec gets without writing them. Each is one of the spec's own with something changed.

classes.py   the classes of sizes by which kernels choose their code
study.py     what the spec's own cases show: which of them are ordinary, and what each size can be
crossing.py  combinations of classes, and cases that enter them all
coverage.py  how many of those combinations some cases enter
shapes.py    the groups that change sizes
arrays.py    the groups that change an array's layout or dtype
suites.py    all groups, divided between the default suite and the large one
"""
