"""Find the faulty ops of a runtime that runs only full graphs, in few calls of it.

The format's own runtime runs the same graph op by op, and supplies the correct tensors.
"""
