/* Ops that move data. */
struct copy { int rank, offset, sizes[8], strides[8]; };

static __attribute__((unused)) float *copy_axis(float *y, const float *x, const struct copy *p, int axis) {
    const int size = p->sizes[axis];
    const ptrdiff_t stride = p->strides[axis];
    if (axis == p->rank - 2 && p->strides[axis + 1] != 1 && p->sizes[axis + 1] < 8) {
        const int few = p->sizes[axis + 1]; /* such as an image's three colours: the long axis makes the better loop */
        for (int j = 0; j < few; j++)
            for (int i = 0; i < size; i++) y[(size_t)i * few + j] = x[i * stride + (ptrdiff_t)j * p->strides[axis + 1]];
        return y + (size_t)size * few;
    }
    if (axis < p->rank - 1) {
        for (int i = 0; i < size; i++) y = copy_axis(y, x + i * stride, p, axis + 1);
        return y;
    }
    if (stride == 1) memcpy(y, x, size * sizeof *y);
    else for (int i = 0; i < size; i++) y[i] = x[i * stride];
    return y + size;
}

/* Reads with any strides and writes in order, which transposes, slices or repeats a tensor. */
KERNEL void copy(float *y, const float *x, const struct copy *p) { copy_axis(y, x + p->offset, p, 0); }

struct concat { int outer, count; const int *widths; };

KERNEL void concat(float *y, const float *const *parts, const struct concat *p) {
    const struct concat q = *p;
    for (size_t row = 0; row < (size_t)q.outer; row++)
        for (int part = 0; part < q.count; part++) {
            const int width = q.widths[part];
            const float *x = parts[part] + row * width;
            for (int i = 0; i < width; i += LANES) store(y + i, load(x + i, width - i), width - i);
            y += width;
        }
}

/* Along the middle axis of [outer, size, inner], each of `count` results mixes `taps` inputs. That resizes, pads or
 * gathers. `table` has a place and a weight for each tap, and the place -1 reads `fill`. */
struct resample { int outer, size, inner, count, taps; float fill; };

KERNEL void resample(float *y, const float *x, const float *table, const struct resample *p) {
    const struct resample q = *p;
    for (int row = 0; row < q.outer; row++, x += (size_t)q.size * q.inner)
        for (const float *taps = table; taps < table + 2 * q.taps * q.count; taps += 2 * q.taps, y += q.inner)
            for (int i = 0, left = q.inner; left > 0; i += LANES, left -= LANES) {
                vec sum = taps[0] < 0 ? splat(q.fill) : taps[1] * load(x + (size_t)taps[0] * q.inner + i, left);
                for (int tap = 1; tap < q.taps; tap++)
                    sum += taps[2 * tap + 1] * load(x + (size_t)taps[2 * tap] * q.inner + i, left);
                store(y + i, sum, left);
            }
}
