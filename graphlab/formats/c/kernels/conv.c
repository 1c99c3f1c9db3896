/* The common block: its pixels are in one `row` of the output, and their windows start at `left`, within the image. */
INLINE void point_at_row(struct block *b, const float *image, int row, int left, const struct window *p) {
    const size_t channels = p->in[3], step = p->stride[1] * channels;
    b->runs = 0, b->length = p->kernel[1] * channels;
    for (int i = 0; i < p->kernel[0]; i++) {
        const unsigned down = row * p->stride[0] - p->pad[0] + i * p->dilation[0];
        if (down >= (unsigned)p->in[1]) continue;
        const float *start = image + ((size_t)down * p->in[2] + left) * channels;
        UNROLLED for (int r = 0; r < ROWS; r++) b->source[b->runs][r] = start + r * step;
        b->weight_row[b->runs++] = i * b->length;
    }
}

/* A convolution that copies nothing: each tap of the kernel points at a pixel, or at `zeros` in the padding. */
KERNEL void conv(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                 const struct window *p) {
    const int height = p->in[1], width = p->in[2], channels = p->in[3], inputs = channels / p->groups;
    const int pixels = p->out[0] * p->out[1] * p->out[2], rows = p->rows ? ROWS : 1;
    int image = 0, row = 0, column = 0;
    const struct operands operands = begin_groups(y, weight, bias, residual, p);
    struct block b;
    /* Away from the left and right edges, a row of the kernel reads one unbroken run. */
    const int can_join = p->groups == 1 && p->dilation[1] == 1;
    for (int first = 0; first < pixels; first += rows) {
        const int first_left = column * p->stride[1] - p->pad[1], last_left = first_left + (ROWS - 1) * p->stride[1];
        if (can_join && p->rows && first_left >= 0 && last_left + p->kernel[1] <= width && column + ROWS < p->out[2]) {
            point_at_row(&b, x + (size_t)image * height * width * channels, row, first_left, p);
            UNROLLED for (int r = 0; r < ROWS; r++) b.target[r] = (size_t)(first + r) * p->out[3];
            all_channels(&b, operands, p);
            column += ROWS;
            continue;
        }
        int top[ROWS], left[ROWS], is_joined = can_join;
        const float *start[ROWS];
        for (int r = 0; r < rows; r++) {
            top[r] = row * p->stride[0] - p->pad[0], left[r] = column * p->stride[1] - p->pad[1];
            start[r] = x + (size_t)image * height * width * channels;
            b.target[r] = (size_t)smaller(first + r, pixels - 1) * p->out[3];
            is_joined &= left[r] >= 0 && left[r] + p->kernel[1] <= width;
            if (first + r + 1 < pixels && ++column == p->out[2]) {
                column = 0;
                if (++row == p->out[1]) row = 0, image++;
            }
        }
        int taps = is_joined ? p->kernel[1] : 1;
        b.runs = 0, b.length = taps * inputs;
        for (int i = 0; i < p->kernel[0]; i++)
            for (int j = 0; j < p->kernel[1]; j += taps, b.runs++) {
                b.weight_row[b.runs] = (i * p->kernel[1] + j) * inputs;
                for (int r = 0; r < rows; r++) {
                    unsigned down = top[r] + i * p->dilation[0], across = left[r] + j * p->dilation[1];
                    int is_inside = down < (unsigned)height && across < (unsigned)width;
                    b.source[b.runs][r] = is_inside ? start[r] + ((size_t)down * width + across) * channels : zeros;
                }
            }
        all_channels(&b, operands, p);
    }
}
