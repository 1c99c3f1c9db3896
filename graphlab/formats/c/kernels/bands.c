/* A chain of layers takes turns on a few rows at a time, so that its inner tensors never leave the cache. */

/* `data` holds the rows of an image from `first` up to `stop`. Its reader has finished with those before `needed`. */
struct band { float *data; int first, stop, needed; };

typedef void convolution(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                         const struct window *p);

/* Appends to `y` the rows whose windows are complete in `x`. */
KERNEL void extend_band(convolution *kernel, struct band *y, struct band *x, const float *weight, const float *bias,
                        const float *residual, const struct window *p) {
    const size_t input_row_size = (size_t)p->in[2] * p->in[3], output_row_size = (size_t)p->out[2] * p->out[3];
    const int extent = (p->kernel[0] - 1) * p->dilation[0] + 1, start = y->stop;
    const int complete_count = (x->stop + p->pad[0] - extent + p->stride[0]) / p->stride[0];
    const int stop = x->stop == p->in[1] ? p->out[1] : complete_count;
    if (stop <= start) return;

    const int first_kept = smaller(y->needed, start);
    if (first_kept > y->first) {
        const float *kept_rows = y->data + (first_kept - y->first) * output_row_size;
        memmove(y->data, kept_rows, (start - first_kept) * output_row_size * sizeof(float));
        y->first = first_kept;
    }

    /* To the kernel, the new rows are a whole image. */
    const int top = start * p->stride[0] - p->pad[0], first_read = larger(top, 0);
    struct window part = *p;
    part.in[1] = x->stop - first_read, part.out[1] = stop - start, part.pad[0] = first_read - top;
    kernel(y->data + (start - y->first) * output_row_size, x->data + (first_read - x->first) * input_row_size, weight,
           bias, residual ? residual + start * output_row_size : NULL, &part);
    y->stop = stop;
    x->needed = stop * p->stride[0] - p->pad[0];
}
