"""Hugging Face's hub and directory layouts. This is no format: it yields files and modules."""

EXTENSIONS = {"repositories": {"hub": f"{__name__}.repository:REPOSITORY"}}
