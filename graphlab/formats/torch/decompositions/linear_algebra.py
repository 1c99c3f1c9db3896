"""Inverses, linear systems and distances, for which ONNX has no ops."""

from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import aten, decomposes, is_static

_MAX_MATRIX_SIZE = 32
"""The elimination is unrolled, with about 15 ops for each column."""

CHECK_SUBSTITUTES = {"aten._linalg_check_errors": lambda *args, **kwargs: None}
"""For a `SubstitutionMode`. ONNX cannot raise an error, so a singular matrix gives NaN."""


@decomposes(aten.linalg_inv.default)
def invert_matrix(matrix: Tensor) -> Any:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    return _eliminate_columns(matrix, identity.expand(matrix.shape))


@decomposes(aten.linalg_inv_ex.default)
def invert_matrix_with_status(matrix: Tensor, *, check_errors: bool) -> Any:
    """The status is 1 for a singular matrix, where PyTorch gives the index of the zero pivot."""
    inverse = invert_matrix(matrix)
    if inverse is NotImplemented:
        return NotImplemented
    return inverse, (~inverse.isfinite()).flatten(-2).any(-1).int()


@decomposes(aten.linalg_solve.default)
def solve_system(matrix: Tensor, right_side: Tensor, *, left: bool) -> Any:
    inverse = invert_matrix(matrix)
    if inverse is NotImplemented:
        return NotImplemented
    if right_side.dim() == 1 or right_side.shape == matrix.shape[:-1]:
        return (inverse @ right_side.unsqueeze(-1)).squeeze(-1)
    return inverse @ right_side if left else right_side @ inverse


@decomposes(aten.linalg_slogdet.default)
def split_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each row is normalized first, so that a large determinant does not overflow."""
    norms = torch.linalg.vector_norm(matrix, dim=-1).clamp(min=torch.finfo(matrix.dtype).tiny)
    determinant = torch.linalg.det(matrix / norms.unsqueeze(-1))
    return determinant.sign(), determinant.abs().log() + norms.log().sum(-1)


def _eliminate_columns(matrix: Tensor, right_side: Tensor) -> Any:
    """Solve `matrix @ result = right_side` by Gauss-Jordan elimination with partial pivoting."""
    size = matrix.shape[-1]
    if matrix.is_complex() or not is_static(size) or size > _MAX_MATRIX_SIZE:
        return NotImplemented
    rows = torch.cat([matrix, right_side], -1)
    row_indices = torch.arange(size)[:, None]
    for column in range(size):
        pivot_index = rows[..., column:, column : column + 1].abs().argmax(-2, True) + column
        pivot_row = rows.gather(-2, pivot_index.expand(*rows.shape[:-2], 1, rows.shape[-1]))
        rows = torch.where(row_indices == pivot_index, rows[..., column : column + 1, :], rows)
        pivot_row = pivot_row / pivot_row[..., column : column + 1]
        rows = rows - rows[..., column : column + 1] * pivot_row
        rows = torch.where(row_indices == column, pivot_row, rows)
    return rows[..., size:]


@decomposes(aten._cdist_forward.default)
def compute_distances(x: Tensor, y: Tensor, order: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)
