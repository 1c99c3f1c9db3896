/* [batch, rows, depth] times [batch, depth, columns], where both are computed and neither can be packed ahead. */
struct matmul { int batch, rows, depth, columns; };

KERNEL void matmul(float *y, const float *a, const float *b, const struct matmul *p) {
    const struct matmul q = *p;
    for (int batch = 0; batch < q.batch; batch++) {
        for (int first = 0; first < q.rows; first += ROWS)
            for (int column = 0; column < q.columns; column += LANES) {
                vec sum[ROWS] = {{0}};
                size_t row[ROWS];
                UNROLLED for (int r = 0; r < ROWS; r++) row[r] = smaller(first + r, q.rows - 1);
                for (size_t k = 0; k < (size_t)q.depth; k++) {
                    vec right = load(b + k * q.columns + column, q.columns - column);
                    UNROLLED for (int r = 0; r < ROWS; r++) sum[r] += a[row[r] * q.depth + k] * right;
                }
                UNROLLED for (int r = 0; r < ROWS; r++) store(y + row[r] * q.columns + column, sum[r], q.columns - column);
            }
        a += (size_t)q.rows * q.depth, b += (size_t)q.depth * q.columns, y += (size_t)q.rows * q.columns;
    }
}
