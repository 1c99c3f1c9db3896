/* A 1 x 1 convolution or a linear layer: a matrix of pixels times the weights. */
#define CACHED_FLOATS 49152 /* what stays in the second-level cache beside the other operand */

/* One chunk of output channels, for the pixels from `start` up to `stop`. */
INLINE void multiply_pixels(const int rows, const int vectors, const float *x, int start, int stop, struct operands o,
                            int first, const struct window *p) {
    const size_t inputs = p->in[3], outputs = p->out[3], panel_size = (size_t)o.depth * PANEL;
    const float *next_panel = o.weight + (first + vectors * LANES) / PANEL * panel_size;
    const float *end = o.weight + (o.count + PANEL - 1) / PANEL * panel_size;
    struct block b;
    b.runs = 1, b.weight_row[0] = 0, b.length = o.depth;
    for (int count = 0; start < stop; start += rows, count++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            const size_t pixel = smaller(start + r, stop - 1); /* the last block repeats the last pixel */
            b.source[0][r] = x + pixel * inputs;
            b.target[r] = pixel * outputs;
        }
        /* Each of the first blocks fetches a panel of the next chunk, while its own are in the cache. */
        o.upcoming = count < vectors && count * panel_size < (size_t)(end - next_panel) ? next_panel + count * panel_size : o.weight;
        multiply(rows, vectors, &b, &o, first, p);
    }
}

#define PIXELS(name, rows, vectors)                                                                                   \
    KERNEL void name(const float *x, int start, int stop, const struct operands *o, int first, const struct window *p) { \
        multiply_pixels(rows, vectors, x, start, stop, *o, first, p);                                                 \
    }
PIXELS(each_pixel_by_1, 1, 1)
PIXELS(each_pixel_by_4, 1, 4)
PIXELS(each_block_by_1, ROWS, 1)
PIXELS(each_block_by_2, ROWS, 2)
PIXELS(each_block_by_3, ROWS, 3)

KERNEL void pointwise(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                      const struct window *p) {
    const int pixels = p->out[0] * p->out[1] * p->out[2];
    const struct operands start_operands = begin_groups(y, weight, bias, residual, p);
    /* Large weights are read once for as many pixels as the cache holds. Small ones stay there anyway. */
    const int is_large = (size_t)start_operands.depth * p->out[3] > CACHED_FLOATS / 4;
    const int batch = is_large ? larger(CACHED_FLOATS / p->in[3] / ROWS, 8) * ROWS : 4 * ROWS;
    for (int start = 0; start < pixels; start += smaller(batch, pixels - start)) {
        const int stop = start + smaller(batch, pixels - start);
        /* A block for one or two last pixels would be mostly wasted. */
        const int rest = (stop - start) % ROWS, split = !p->rows ? start : rest <= ROWS / 4 ? stop - rest : stop;
        struct operands o = start_operands;
        for (int group = 0; group < p->groups; group++, advance_group(&o, p)) {
            for (int first = 0, vectors; start < split && first < o.count; first += vectors * LANES) {
                vectors = count_vectors(1, o.count - first, p);
                (vectors == 3 ? each_block_by_3 : vectors == 2 ? each_block_by_2 : each_block_by_1)(x, start, split, &o, first, p);
            }
            for (int first = 0, vectors; split < stop && first < o.count; first += vectors * LANES) {
                vectors = count_vectors(0, o.count - first, p);
                (vectors == 4 ? each_pixel_by_4 : each_pixel_by_1)(x, split, stop, &o, first, p);
            }
        }
    }
}
