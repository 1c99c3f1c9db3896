"""Why a model will not convert to a target, and which rewrites fix that.

Formats provide the checks (`checker.py`) and the targets (`targets.py`) as extensions.
"""
