"""The shapes that each layer accepts and returns.

ncnn checks none of them: on a wrong shape it crashes, or reads out of bounds.
"""
