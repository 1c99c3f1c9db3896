/* Each channel has a kernel of its own, and the weights are [kernel row, kernel column, channel]. Neighbouring pixels
 * share most of their inputs, so with the kernel's width and stride known, each is loaded once for ROWS pixels. */
INLINE void depthwise_block(const int taps, const int stride, const int dilation, const int is_inside, float *y,
                            const float *image, const float *weight, const float *bias, const float *residual, int top,
                            int first, int count, const struct window *p) {
    const int width = p->in[2], left = first * stride - p->pad[1];
    const ptrdiff_t channels = p->in[3];
    vec sum[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) sum[r] = load(bias, count);
    for (int i = 0; i < p->kernel[0]; i++) {
        const unsigned down = top + i * p->dilation[0];
        if (down >= (unsigned)p->in[1]) continue;
        ptrdiff_t offset = ((ptrdiff_t)down * width + left) * channels;
        vec w[32];
        UNROLLED for (int j = 0; j < taps; j++) w[j] = load(weight + (i * taps + j) * channels, count);
        UNROLLED for (int at = 0; at <= (ROWS - 1) * stride + (taps - 1) * dilation; at++, offset += channels) {
            if (!is_inside && (unsigned)(left + at) >= (unsigned)width) continue;
            const vec value = load(image + offset, count);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const int reach = at - r * stride;
                if (reach >= 0 && reach % dilation == 0 && reach / dilation < taps) sum[r] += value * w[reach / dilation];
            }
        }
    }
    const int pixel_count = is_inside ? ROWS : p->out[2] - first;
    const float low = p->range[0], high = p->range[1];
#define EACH_PIXEL UNROLLED for (int r = 0; r < ROWS; r++) if (r < pixel_count)
    if (residual) EACH_PIXEL sum[r] += load(residual + r * channels, count);
    if (p->activation == CLIP) UNROLLED for (int r = 0; r < ROWS; r++) sum[r] = activated(sum[r], CLIP, low, high);
    if (p->activation == HARD_SWISH) UNROLLED for (int r = 0; r < ROWS; r++) sum[r] = activated(sum[r], HARD_SWISH, low, high);
    EACH_PIXEL store(y + r * channels, sum[r], count);
}

/* A block within the image's width, on a full vector of channels, is compiled without any check. */
INLINE void depthwise(const int taps, const int stride, const int dilation, float *y, const float *x,
                      const float *weight, const float *bias, const float *residual, const struct window *window) {
    const struct window q = *window, *p = &q;
    const int channels = p->in[3], extent = (ROWS - 1) * stride + (taps - 1) * dilation;
    for (int line = 0; line < p->out[0] * p->out[1]; line++) {
        const int top = line % p->out[1] * p->stride[0] - p->pad[0];
        const float *image = x + (size_t)(line / p->out[1]) * p->in[1] * p->in[2] * channels;
        for (int first = 0; first < p->out[2]; first += ROWS) {
            const int left = first * stride - p->pad[1];
            const int is_inside = left >= 0 && left + extent < p->in[2] && first + ROWS <= p->out[2];
            const size_t start = ((size_t)line * p->out[2] + first) * channels;
#define BLOCK_AT(is_inside, count)                                                                         \
    depthwise_block(taps, stride, dilation, is_inside, y + start + i, image + i, weight + i, bias + i,     \
                    residual ? residual + start + i : NULL, top, first, count, p)
            int i = 0;
            if (is_inside) for (; i + LANES <= channels; i += LANES) BLOCK_AT(1, LANES);
            for (; i + LANES <= channels; i += LANES) BLOCK_AT(0, LANES);
            if (i < channels) BLOCK_AT(0, channels - i);
        }
    }
}

#define DEPTHWISE(taps, stride, dilation)                                                                         \
    KERNEL void depthwise_##taps##_##stride##_##dilation(float *y, const float *x, const float *weight,           \
                                                         const float *bias, const float *residual,                \
                                                         const struct window *p) {                                \
        depthwise(taps, stride, dilation, y, x, weight, bias, residual, p);                                       \
    }
