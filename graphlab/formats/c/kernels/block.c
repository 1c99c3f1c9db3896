/* The heart of every convolution and linear layer: a few pixels times a few vectors of output channels, summed in
 * registers. Each number that is loaded then serves several multiplications.
 *
 * The weights are packed as [group][panel][input][PANEL], so that a block reads them straight through. */
#define PANEL 16

/* Where a block's pixels find their inputs: in `runs` stretches of `length` numbers, at `weight_row` of a panel. */
struct block {
    const float *source[MAX_TAPS][ROWS];
    int weight_row[MAX_TAPS], runs, length;
    size_t target[ROWS];
};

struct operands {
    float *y;
    const float *weight, *bias, *residual;
    const float *upcoming;            /* a panel to fetch into the cache meanwhile */
    int depth, channel, count, shift; /* rows of a panel; the first output and those left; the group's first input */
};

INLINE void multiply(const int rows, const int vectors, const struct block *b, const struct operands *o, int first,
                     const struct window *p) {
    vec sum[ROWS][4];
    const float *panel[4];
    const int channel = o->channel + first, last = o->count - first - (vectors - 1) * LANES;
    UNROLLED for (int v = 0; v < vectors; v++) {
        int at = first + v * LANES;
        panel[v] = o->weight + (size_t)(at / PANEL) * o->depth * PANEL + at % PANEL;
        vec bias = load(o->bias + channel + v * LANES, v < vectors - 1 ? LANES : last);
        UNROLLED for (int r = 0; r < rows; r++) sum[r][v] = bias;
    }
    for (int run = 0; run < b->runs; run++) {
        const float *x[ROWS];
        UNROLLED for (int r = 0; r < rows; r++) x[r] = b->source[run][r] + o->shift;
        size_t at = (size_t)b->weight_row[run] * PANEL;
        size_t length = b->length;
        /* With one vector, each input is an operand of its multiplication, and x86 decodes that faster at a constant
         * offset than with an index. The empty asm keeps the compiler from going back to an index. */
        for (; vectors == 1 && rows > 1 && length >= 4; length -= 4) {
            UNROLLED for (int k = 0; k < 4; k++, at += PANEL) {
                const vec w = load(panel[0] + at, LANES);
                UNROLLED for (int r = 0; r < rows; r++) sum[r][0] += x[r][k] * w;
            }
            UNROLLED for (int r = 0; r < rows; r++) __asm__("" : "=r"(x[r]) : "0"(x[r] + 4));
        }
        for (size_t k = 0; k < length; k++, at += PANEL) {
            vec w[4];
            if (rows > 1 && vectors > 1) __builtin_prefetch(o->upcoming + at, 0, 2);
            UNROLLED for (int v = 0; v < vectors; v++) w[v] = load(panel[v] + at, LANES);
            UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += x[r][k] * w[v];
        }
    }
#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
#define PLACE b->target[r] + channel + v * LANES
    const float low = p->range[0], high = p->range[1], *residual = o->residual;
    float *y = o->y;
    if (residual) EACH_SUM sum[r][v] += load(residual + PLACE, v < vectors - 1 ? LANES : last);
    if (p->activation == CLIP) EACH_SUM sum[r][v] = activated(sum[r][v], CLIP, low, high);
    if (p->activation == HARD_SWISH) EACH_SUM sum[r][v] = activated(sum[r][v], HARD_SWISH, low, high);
    if (last >= LANES) {
        EACH_SUM store(y + PLACE, sum[r][v], LANES);
    } else {
        EACH_SUM store(y + PLACE, sum[r][v], v < vectors - 1 ? LANES : last);
    }
}

#define BLOCK(name, rows, vectors)                                                                       \
    KERNEL void name(const struct block *b, const struct operands *o, int first, const struct window *p) { \
        multiply(rows, vectors, b, o, first, p);                                                         \
    }
BLOCK(pixel_by_1, 1, 1)
BLOCK(pixel_by_4, 1, 4)
BLOCK(rows_by_1, ROWS, 1)
BLOCK(rows_by_2, ROWS, 2)
BLOCK(rows_by_3, ROWS, 3)

INLINE struct operands begin_groups(float *y, const float *weight, const float *bias, const float *residual,
                                    const struct window *p) {
    const int depth = p->kernel[0] * p->kernel[1] * (p->in[3] / p->groups);
    return (struct operands){y, weight, bias, residual, weight, depth, 0, p->out[3] / p->groups, 0};
}

INLINE void advance_group(struct operands *o, const struct window *p) {
    if (p->groups == 1) return;
    o->weight += (size_t)(o->count + PANEL - 1) / PANEL * PANEL * o->depth;
    o->channel += o->count;
    o->shift += p->in[3] / p->groups;
}

/* How many vectors the next block takes of the `channels` that are left. Two and two are faster than three and one. */
INLINE int count_vectors(int has_rows, int channels, const struct window *p) {
    const int left = (channels + LANES - 1) / LANES;
    if (has_rows) return smaller(left == 4 ? 2 : left, p->vectors);
    return left >= 4 && p->vectors > 1 ? 4 : 1;
}

/* All output channels for one block of pixels. */
INLINE void all_channels(const struct block *b, struct operands o, const struct window *p) {
    for (int group = 0; group < p->groups; group++, advance_group(&o, p))
        for (int first = 0, vectors; first < o.count; first += vectors * LANES) {
            vectors = count_vectors(p->rows, o.count - first, p);
            if (p->rows) (vectors == 3 ? rows_by_3 : vectors == 2 ? rows_by_2 : rows_by_1)(b, &o, first, p);
            else (vectors == 4 ? pixel_by_4 : pixel_by_1)(b, &o, first, p);
        }
}
