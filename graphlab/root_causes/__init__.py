"""Why a tensor is wrong: a search for the smallest edit that gives the reference's values.

The edit that is found is also the fix. The diff reaches this package as an extension, because a
fix is a pass, and passes are verified by the diff.
"""

EXTENSIONS = {"cause_finders": {"search": f"{__name__}.search:CauseSearch"}}
