/* Ops that visit the middle axis of [outer, size, inner] in order, or with `is_reversed` from its end. */
struct scan { int outer, size, inner, is_reversed, is_exclusive, count; };

#define EACH_LINE                                       \
    for (size_t row = 0; row < (size_t)p->outer; row++) \
        for (size_t column = 0; column < (size_t)p->inner; column++)

INLINE int get_scan_position(int step, const struct scan *p) { return p->is_reversed ? p->size - 1 - step : step; }

KERNEL void cumsum(float *y, const float *x, const struct scan *p) {
    EACH_LINE {
        float sum = 0;
        for (int step = 0; step < p->size; step++) {
            size_t offset = (row * p->size + get_scan_position(step, p)) * p->inner + column;
            y[offset] = p->is_exclusive ? sum : sum + x[offset];
            sum += x[offset];
        }
    }
}

/* Of equal elements, the first that is visited wins. */
INLINE void find_extremum(const float sign, float *y, const float *x, const struct scan *p) {
    EACH_LINE {
        const float *line = x + row * p->size * p->inner + column;
        size_t best = get_scan_position(0, p);
        for (int step = 1; step < p->size; step++) {
            size_t position = get_scan_position(step, p);
            if (sign * line[position * p->inner] > sign * line[best * p->inner]) best = position;
        }
        *y++ = best;
    }
}
KERNEL void argmax(float *y, const float *x, const struct scan *p) { find_extremum(1, y, x, p); }
KERNEL void argmin(float *y, const float *x, const struct scan *p) { find_extremum(-1, y, x, p); }

/* The positions of the `count` largest elements, or with `is_reversed` of the smallest, by insertion into the result. */
KERNEL void top_indices(float *y, const float *x, const struct scan *p) {
    const float sign = p->is_reversed ? -1 : 1;
    const size_t stride = p->inner;
    EACH_LINE {
        const float *line = x + row * p->size * stride + column;
        float *best = y + row * p->count * stride + column;
        for (int position = 0; position < p->size; position++) {
            int rank = smaller(position, p->count);
            for (; rank > 0 && sign * line[position * stride] > sign * line[(size_t)best[(rank - 1) * stride] * stride]; rank--)
                if (rank < p->count) best[rank * stride] = best[(rank - 1) * stride];
            if (rank < p->count) best[rank * stride] = position;
        }
    }
}
