/* Picks `count` positions along the middle axis of [outer, size, inner]. A negative index counts from the end. */
struct gather { int outer, size, inner, count; };

/* Copies `length` numbers from position `index`, or writes zeros if there is no such position. */
INLINE void copy_position(float *y, const float *x, float index, int length, const struct gather *p) {
    if (index >= -p->size && index < p->size) {
        size_t position = index < 0 ? index + p->size : index;
        memcpy(y, x + position * p->inner, length * sizeof *y);
    } else {
        status |= INDEX_OUT_OF_RANGE;
        memset(y, 0, length * sizeof *y);
    }
}

/* The same indices for each row, as in the lookup of an embedding. */
KERNEL void gather(float *y, const float *x, const float *indices, const struct gather *p) {
    for (int row = 0; row < p->outer; row++, x += (size_t)p->size * p->inner)
        for (int i = 0; i < p->count; i++, y += p->inner) copy_position(y, x, indices[i], p->inner, p);
}

/* An index for each element of the result. */
KERNEL void gather_elements(float *y, const float *x, const float *indices, const struct gather *p) {
    for (int row = 0; row < p->outer; row++, x += (size_t)p->size * p->inner)
        for (int i = 0; i < p->count; i++)
            for (int j = 0; j < p->inner; j++) copy_position(y++, x + j, *indices++, 1, p);
}
