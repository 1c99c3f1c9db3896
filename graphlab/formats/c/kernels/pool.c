/* The largest or the mean of each window. */
INLINE void pool(const int is_max, float *y, const float *x, const struct window *p) {
    const int height = p->in[1], width = p->in[2], channels = p->in[3];
    for (int line = 0; line < p->out[0] * p->out[1]; line++) {
        const int top = line % p->out[1] * p->stride[0] - p->pad[0];
        const float *image = x + (size_t)(line / p->out[1]) * height * width * channels;
        for (int column = 0; column < p->out[2]; column++, y += channels) {
            const int left = column * p->stride[1] - p->pad[1];
            for (int channel = 0; channel < channels; channel += LANES) {
                vec result = splat(is_max ? -INFINITY : 0);
                int inside = 0, padded = 0;
                for (int i = 0, down = top; i < p->kernel[0]; i++, down += p->dilation[0])
                    for (int j = 0, across = left; j < p->kernel[1]; j++, across += p->dilation[1]) {
                        padded += down < height + p->pad_after[0] && across < width + p->pad_after[1];
                        if ((unsigned)down >= (unsigned)height || (unsigned)across >= (unsigned)width) continue;
                        vec value = load(image + ((size_t)down * width + across) * channels + channel, channels - channel);
                        result = is_max ? choose(value > result, value, result) : result + value;
                        inside++;
                    }
                store(y + channel, is_max ? result : result / (float)(p->counts_padding ? padded : inside), channels - channel);
            }
        }
    }
}

KERNEL void max_pool(float *y, const float *x, const struct window *p) { pool(1, y, x, p); }
KERNEL void average_pool(float *y, const float *x, const struct window *p) { pool(0, y, x, p); }
