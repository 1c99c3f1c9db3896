/* Samples an image [batch, height, width, channels] at `count` points (x, y) each, whose coordinates go from -1 to 1. */
enum sampling { NEAREST, LINEAR, CUBIC };
enum padding { ZEROS, BORDER, REFLECTION };
struct grid_sample { int in[4], count, aligns_corners; enum sampling sampling; enum padding padding; };

/* Moves a coordinate into the image, unless the padding is zeros. */
INLINE float pad_coordinate(float x, int size, const struct grid_sample *p) {
    if (p->padding == ZEROS) return x;
    if (p->padding == REFLECTION) {
        const float low = p->aligns_corners ? 0 : -0.5f, span = p->aligns_corners ? size - 1 : size;
        const float phase = span > 0 ? fmodf(fabsf(x - low), 2 * span) : 0;
        x = low + (phase > span ? 2 * span - phase : phase);
    }
    return fminf(fmaxf(x, 0), size - 1);
}

/* Keys' cubic convolution, with a slope of -0.75. */
INLINE float weigh_cubic(float d) { return d <= 1 ? (1.25f * d - 2.25f) * d * d + 1 : -0.75f * (((d - 5) * d + 8) * d - 4); }

/* The pixels along one axis that contribute to a point, with their weights. Returns their number. */
KERNEL int find_pixels(int *pixels, float *weights, float point, int size, const struct grid_sample *p) {
    float x = p->aligns_corners ? (point + 1) / 2 * (size - 1) : ((point + 1) * size - 1) / 2;
    if (p->sampling != CUBIC) x = pad_coordinate(x, size, p);
    const int tap_count = p->sampling == CUBIC ? 4 : p->sampling == LINEAR ? 2 : 1;
    const float first = p->sampling == NEAREST ? rintf(x) : floorf(x) - (p->sampling == CUBIC);
    int count = 0;
    for (int tap = 0; tap < tap_count; tap++) {
        const float distance = fabsf(first + tap - x);
        const float pixel = p->sampling == CUBIC ? pad_coordinate(first + tap, size, p) : first + tap;
        if (!(pixel >= 0 && pixel < size)) continue; /* also for NaN */
        pixels[count] = pixel;
        weights[count++] = p->sampling == CUBIC ? weigh_cubic(distance) : p->sampling == LINEAR ? 1 - distance : 1;
    }
    return count;
}

KERNEL void grid_sample(float *y, const float *x, const float *grid, const struct grid_sample *p) {
    const size_t height = p->in[1], width = p->in[2], channels = p->in[3];
    for (int image = 0; image < p->in[0]; image++, x += height * width * channels)
        for (int point = 0; point < p->count; point++, grid += 2, y += channels) {
            int rows[4], columns[4];
            float row_weights[4], column_weights[4];
            const int column_count = find_pixels(columns, column_weights, grid[0], width, p);
            const int row_count = find_pixels(rows, row_weights, grid[1], height, p);
            for (int channel = 0, left = channels; left > 0; channel += LANES, left -= LANES) {
                vec sum = {0};
                for (int i = 0; i < row_count; i++)
                    for (int j = 0; j < column_count; j++)
                        sum += row_weights[i] * column_weights[j] * load(x + (rows[i] * width + columns[j]) * channels + channel, left);
                store(y + channel, sum, left);
            }
        }
}
