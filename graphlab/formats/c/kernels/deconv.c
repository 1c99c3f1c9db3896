/* A transposed convolution. Pixels that lie `spread` apart in the result meet the same taps, so they share a block. */
struct tap { const float *row; int column, weight_row; };

/* The taps that meet input pixels, for the output pixel in `line` and the column `phase`. Returns their number. */
INLINE int find_taps(struct tap *taps, const float *x, int line, int phase, const struct window *p) {
    const size_t row_size = (size_t)p->in[2] * p->in[3];
    const float *image = x + (size_t)(line / p->out[1]) * p->in[1] * row_size;
    int count = 0;
    for (int i = 0; i < p->kernel[0]; i++) {
        const int top = line % p->out[1] - p->pad[0] + i * p->dilation[0];
        if (top < 0 || top % p->spread[0] || top / p->spread[0] >= p->in[1]) continue;
        for (int j = 0; j < p->kernel[1]; j++) {
            const int left = phase - p->pad[1] + j * p->dilation[1];
            const int weight_row = (i * p->kernel[1] + j) * (p->in[3] / p->groups);
            if (left % p->spread[1] == 0)
                taps[count++] = (struct tap){image + top / p->spread[0] * row_size, left / p->spread[1], weight_row};
        }
    }
    return count;
}

KERNEL void deconv(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                   const struct window *p) {
    const int width = p->in[2], channels = p->in[3], rows = p->rows ? ROWS : 1, step = p->spread[1];
    const struct operands operands = begin_groups(y, weight, bias, residual, p);
    struct tap taps[MAX_TAPS];
    struct block b;
    b.length = channels / p->groups;
    for (int line = 0; line < p->out[0] * p->out[1]; line++)
        for (int phase = 0; phase < smaller(step, p->out[2]); phase++) {
            const int last = (p->out[2] - 1 - phase) / step;
            b.runs = find_taps(taps, x, line, phase, p);
            for (int first = 0; first <= last; first += rows) {
                for (int run = 0; run < b.runs; run++) {
                    b.weight_row[run] = taps[run].weight_row;
                    UNROLLED for (int r = 0; r < ROWS; r++) {
                        const unsigned across = taps[run].column + smaller(first + r, last);
                        b.source[run][r] = across < (unsigned)width ? taps[run].row + (size_t)across * channels : zeros;
                    }
                }
                UNROLLED for (int r = 0; r < ROWS; r++)
                    b.target[r] = ((size_t)line * p->out[2] + phase + smaller(first + r, last) * step) * p->out[3];
                all_channels(&b, operands, p);
            }
        }
}
