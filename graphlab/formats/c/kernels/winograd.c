/* Winograd's F(4 x 4, 3 x 3): a tile of 4 x 4 outputs takes 36 multiplications for each pair of channels, and not 144.
 *
 *     Y = At [ sum over the input channels of (G g Gt) * (Bt d B) ] A
 *
 * for the 6 x 6 inputs d and the kernel g. G g Gt is stored as the weights, packed as [point][panel][input][16], so
 * the sum is one matrix product for each of the 36 points, which go column by column.
 * The polynomials are evaluated at 0, +-INNER, +-OUTER and infinity, which rounds less than the textbook's 1 and 2. */
#define INNER 0.625f
#define OUTER 1.5f
#define WINOGRAD_PANEL 16
enum { TILE = 4, PATCH = 6, POINTS = PATCH * PATCH };

/* The transformed inputs of `p->tiles` tiles, as [point][block of tiles][vector of channels][ROWS][LANES], so that the
 * product reads them at constant offsets. And their products, for up to three vectors of the output channels. */
static float patches[POINTS * (MAX_PATCH_ROWS + WINOGRAD_PANEL) + ROWS * LANES] __attribute__((aligned(64)));
static vec tile_products[3][MAX_TILES][POINTS + 1];

/* Bt d, for six vectors that lie `step` apart. */
INLINE void transform_input(vec *d, const int step) {
    const float a = INNER * INNER, b = OUTER * OUTER;
    const vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
    const vec inner_even = d4 - b * d2, inner_odd = d3 - b * d1, outer_even = d4 - a * d2, outer_odd = d3 - a * d1;
    d[0] = d4 + a * b * d0 - (a + b) * d2;
    d[step] = inner_even + INNER * inner_odd;
    d[2 * step] = inner_even - INNER * inner_odd;
    d[3 * step] = outer_even + OUTER * outer_odd;
    d[4 * step] = outer_even - OUTER * outer_odd;
    d[5 * step] = d5 + a * b * d1 - (a + b) * d3;
}

/* At m: the four results replace the first four of six vectors. */
INLINE void transform_output(vec *m, const int step) {
    const vec inner_even = m[step] + m[2 * step], inner_odd = m[step] - m[2 * step];
    const vec outer_even = m[3 * step] + m[4 * step], outer_odd = m[3 * step] - m[4 * step];
    m[0] += inner_even + outer_even;
    m[step] = INNER * inner_odd + OUTER * outer_odd;
    m[2 * step] = INNER * INNER * inner_even + OUTER * OUTER * outer_even;
    m[3 * step] = m[5 * step] + INNER * INNER * INNER * inner_odd + OUTER * OUTER * OUTER * outer_odd;
}

struct tile { int image, top, left; };

INLINE struct tile locate_tile(int index, const struct window *p) {
    const int columns = (p->out[2] + TILE - 1) / TILE, rows = (p->out[1] + TILE - 1) / TILE;
    return (struct tile){index / columns / rows, index / columns % rows * TILE, index % columns * TILE};
}

/* Transforms one vector of channels, from `channel` on. */
INLINE void read_patch(float *target, size_t point_stride, const float *const *pixels, int channel, int count) {
    vec d[POINTS];
    UNROLLED for (int i = 0; i < PATCH; i++) {
        UNROLLED for (int j = 0; j < PATCH; j++) d[i * PATCH + j] = load(pixels[i * PATCH + j] + channel, count);
        transform_input(d + i * PATCH, 1);
    }
    UNROLLED for (int j = 0; j < PATCH; j++) {
        transform_input(d + j, PATCH);
        UNROLLED for (int i = 0; i < PATCH; i++, target += point_stride) store(target + channel * ROWS, d[i * PATCH + j], LANES);
    }
}

/* Each pixel of the patch is in the image, or is `zeros` in the padding. */
KERNEL void read_tile(float *target, size_t point_stride, const float *x, struct tile tile, const struct window *p) {
    const int height = p->in[1], width = p->in[2], channels = p->in[3];
    const int top = tile.top - p->pad[0], left = tile.left - p->pad[1];
    const float *pixels[POINTS];
    for (int i = 0; i < PATCH; i++) {
        const int has_row = top + i >= 0 && top + i < height;
        const float *row = x + ((size_t)tile.image * height + (has_row ? top + i : 0)) * width * channels;
        if (has_row && left >= 0 && left + PATCH <= width) {
            UNROLLED for (int j = 0; j < PATCH; j++) pixels[i * PATCH + j] = row + (size_t)(left + j) * channels;
        } else {
            for (int j = 0; j < PATCH; j++)
                pixels[i * PATCH + j] = has_row && (unsigned)(left + j) < (unsigned)width ? row + (size_t)(left + j) * channels : zeros;
        }
    }
    int channel = 0;
    for (; channel + LANES <= channels; channel += LANES) read_patch(target, point_stride, pixels, channel, LANES);
    if (channel < channels) read_patch(target, point_stride, pixels, channel, channels - channel);
}

/* For each point, [tiles, depth] times [depth, `vectors` vectors of channels from `first`]. */
INLINE void multiply_points(const int vectors, const float *weight, int first, int tile_count, size_t depth,
                            size_t point_stride, const struct window *p) {
    const size_t panel_count = (p->out[3] + WINOGRAD_PANEL - 1) / WINOGRAD_PANEL;
    const size_t point_size = panel_count * depth * WINOGRAD_PANEL;
    for (int point = 0; point < POINTS; point++, weight += point_size) {
        const float *panel[3];
        const size_t ahead = point + 1 < POINTS ? point_size : 0;
        UNROLLED for (int v = 0; v < vectors; v++) {
            const size_t channel = first + v * LANES;
            panel[v] = weight + channel / WINOGRAD_PANEL * depth * WINOGRAD_PANEL + channel % WINOGRAD_PANEL;
        }
        for (int tile = 0; tile < tile_count; tile += ROWS) {
            const float *rows = patches + point * point_stride + tile * depth;
            vec sum[ROWS][3];
            UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
            for (size_t start = 0; start < (size_t)p->in[3]; start += LANES, rows += ROWS * LANES)
                UNROLLED for (int k = 0; k < LANES; k++) {
                    vec w[3];
                    /* The next inputs and the next point's weights arrive meanwhile. */
                    if (k < ROWS) __builtin_prefetch(rows + (ROWS + k) * LANES);
                    UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(panel[v] + ahead + (start + k) * WINOGRAD_PANEL);
                    UNROLLED for (int v = 0; v < vectors; v++) w[v] = load(panel[v] + (start + k) * WINOGRAD_PANEL, LANES);
                    UNROLLED for (int r = 0; r < ROWS; r++)
                        UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += rows[r * LANES + k] * w[v];
                }
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < vectors; v++) tile_products[v][tile + r][point] = sum[r][v];
        }
    }
}

/* The first `rows` x `columns` pixels of a tile, with the bias, the residual and the activation. */
INLINE void write_pixels(float *y, const vec *products, const float *bias, const float *residual, int rows, int columns,
                         int count, const struct window *p) {
    const size_t channels = p->out[3], row_size = p->out[2] * channels;
    const float low = p->range[0], high = p->range[1];
    const enum activation activation = p->activation;
    const vec offset = load(bias, count);
    vec m[POINTS];
    UNROLLED for (int j = 0; j < PATCH; j++) {
        UNROLLED for (int i = 0; i < PATCH; i++) m[i * PATCH + j] = products[j * PATCH + i];
        transform_output(m + j, PATCH);
    }
#define EACH_COLUMN UNROLLED for (int j = 0; j < TILE; j++) if (j < columns)
    UNROLLED for (int i = 0; i < TILE; i++) {
        if (i >= rows) break;
        vec *sum = m + i * PATCH;
        transform_output(sum, 1);
        EACH_COLUMN sum[j] += offset;
        if (residual) EACH_COLUMN sum[j] += load(residual + i * row_size + j * channels, count);
        if (activation == CLIP) EACH_COLUMN sum[j] = activated(sum[j], CLIP, low, high);
        if (activation == HARD_SWISH) EACH_COLUMN sum[j] = activated(sum[j], HARD_SWISH, low, high);
        EACH_COLUMN store(y + i * row_size + j * channels, sum[j], count);
    }
}

/* One vector of channels. A whole tile is compiled without any check. */
KERNEL void write_tile(float *y, const vec *products, const float *bias, const float *residual, struct tile tile,
                       int channel, const struct window *p) {
    const int rows = p->out[1] - tile.top, columns = p->out[2] - tile.left, count = p->out[3] - channel;
    const size_t start = (((size_t)tile.image * p->out[1] + tile.top) * p->out[2] + tile.left) * p->out[3] + channel;
    if (residual) residual += start;
    if (rows >= TILE && columns >= TILE && count >= LANES)
        write_pixels(y + start, products, bias + channel, residual, TILE, TILE, LANES, p);
    else
        write_pixels(y + start, products, bias + channel, residual, rows, columns, count, p);
}

KERNEL void winograd(float *y, const float *x, const float *weight, const float *bias, const float *residual,
                     const struct window *p) {
    const int total = p->out[0] * ((p->out[1] + TILE - 1) / TILE) * ((p->out[2] + TILE - 1) / TILE);
    /* The padding of each point keeps the 36 stores of a patch out of one cache set. */
    const size_t depth = (p->in[3] + WINOGRAD_PANEL - 1) / WINOGRAD_PANEL * WINOGRAD_PANEL;
    const size_t point_stride = p->tiles * depth + WINOGRAD_PANEL;
    for (int start = 0; start < total; start += p->tiles) {
        const int count = smaller(p->tiles, total - start);
        struct tile tiles[MAX_TILES];
        for (int i = 0; i < count; i++) {
            tiles[i] = locate_tile(start + i, p);
            read_tile(patches + i / ROWS * ROWS * depth + i % ROWS * LANES, point_stride, x, tiles[i], p);
        }
        for (int first = 0, vectors; first < p->out[3]; first += vectors * LANES) {
            const int left = (p->out[3] - first + LANES - 1) / LANES;
            vectors = left == 4 ? 2 : smaller(left, 3);
            if (vectors == 3) multiply_points(3, weight, first, count, depth, point_stride, p);
            else if (vectors == 2) multiply_points(2, weight, first, count, depth, point_stride, p);
            else multiply_points(1, weight, first, count, depth, point_stride, p);
            for (int i = 0; i < count; i++)
                for (int v = 0; v < vectors; v++)
                    write_tile(y, tile_products[v][i], bias, residual, tiles[i], first + v * LANES, p);
        }
    }
}
