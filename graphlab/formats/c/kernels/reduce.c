/* Ops along the middle axis of [outer, size, inner]. */
struct along { int outer, size, inner; float factor, epsilon; };

enum reduction { SUM, LARGEST, SMALLEST, PRODUCT };

INLINE vec combined(enum reduction how, vec a, vec b) {
    return how == SUM ? a + b : how == PRODUCT ? a * b : choose((how == LARGEST ? b > a : b < a) | (b != b), b, a);
}

/* `size` vectors that lie `stride` apart. A long sum is taken in parts, or its last terms would be lost in the total. */
INLINE vec reduced(enum reduction how, const float *x, int size, size_t stride, int count) {
    const vec neutral = splat(how == SUM ? 0 : how == PRODUCT ? 1 : how == LARGEST ? -INFINITY : INFINITY);
    vec total = neutral;
    for (int start = 0; start < size; start += 128) {
        vec even = neutral, odd = neutral;
        int i = start, end = smaller(start + 128, size);
        for (; i + 1 < end; i += 2) {
            even = combined(how, even, load(x + i * stride, count));
            odd = combined(how, odd, load(x + (i + 1) * stride, count));
        }
        if (i < end) even = combined(how, even, load(x + i * stride, count));
        total = combined(how, total, combined(how, even, odd));
    }
    return total;
}

INLINE float reduced_row(enum reduction how, const float *x, int size) {
    vec lanes = reduced(how, x, size / LANES, LANES, LANES), total = splat(lanes[0]);
    for (int i = 1; i < LANES; i++) total = combined(how, total, splat(lanes[i]));
    for (int i = size / LANES * LANES; i < size; i++) total = combined(how, total, splat(x[i]));
    return total[0];
}

#define REDUCE(name, how)                                                                                      \
    KERNEL void reduce_##name(float *y, const float *x, const struct along *p) {                               \
        for (int row = 0; row < p->outer; row++, y += p->inner, x += (size_t)p->size * p->inner)               \
            if (p->inner == 1) *y = p->factor * reduced_row(how, x, p->size);                                  \
            else for (int i = 0; i < p->inner; i += LANES)                                                     \
                store(y + i, p->factor * reduced(how, x + i, p->size, p->inner, p->inner - i), p->inner - i);  \
    }
REDUCE(sum, SUM)
REDUCE(max, LARGEST)
REDUCE(min, SMALLEST)
REDUCE(product, PRODUCT)

#define EACH_VECTOR for (int i = 0, left = p->size; left > 0; i += LANES, left -= LANES)
#define EACH_ROW for (int row = 0; row < p->outer; row++, x += p->size, y += p->size)

/* The largest is taken out first, or exp would overflow. */
INLINE void softmax_rows(const int takes_log, float *y, const float *x, const struct along *p) {
    EACH_ROW {
        float largest = reduced_row(LARGEST, x, p->size);
        EACH_VECTOR store(y + i, exponential(load(x + i, left) - largest), left);
        float sum = reduced_row(SUM, y, p->size), log_sum = takes_log ? logf(sum) : 0;
        EACH_VECTOR store(y + i, takes_log ? load(x + i, left) - largest - log_sum : load(y + i, left) / sum, left);
    }
}
KERNEL void softmax(float *y, const float *x, const struct along *p) { softmax_rows(0, y, x, p); }
KERNEL void log_softmax(float *y, const float *x, const struct along *p) { softmax_rows(1, y, x, p); }

/* (x - mean) / sqrt(variance + epsilon) for each row. A `factor` of 0 leaves the mean in, as RMS norm does. */
KERNEL void normalize(float *y, const float *x, const struct along *p) {
    EACH_ROW {
        float mean = p->factor ? reduced_row(SUM, x, p->size) / p->size : 0;
        EACH_VECTOR store(y + i, (load(x + i, left) - mean) * (load(x + i, left) - mean), left);
        float scale = 1 / sqrtf(reduced_row(SUM, y, p->size) / p->size + p->epsilon);
        EACH_VECTOR store(y + i, (load(x + i, left) - mean) * scale, left);
    }
}
