"""The families of edits, by topic. `root_causes.families` lists them in order.

Each is a generator that takes the problem and one of its sides, tries edits of that side, and
yields a `Hypothesis` for each one that gives the other side's tensor.
"""
