/* Between the inputs and the outputs, integers and Booleans are floats, so that they share every kernel. That is exact
 * below 2^24, and each result that could be larger is checked. */
#define MAX_INTEGER 16777215.0f

struct integers { int size; float low, high; };

INLINE float check_integer(float x, float low, float high) {
    if (x >= low && x <= high) return x + 0.0f; /* -0 becomes 0 */
    status |= INTEGER_OUT_OF_RANGE;
    return 0;
}

KERNEL void check_range(float *y, const float *x, const struct integers *p) {
    for (int i = 0; i < p->size; i++) y[i] = check_integer(x[i], p->low, p->high);
}

#define FROM_INTEGERS(type)                                                                             \
    KERNEL void from_##type(float *y, const type *x, const struct integers *p) {                        \
        for (int i = 0; i < p->size; i++) y[i] = check_integer((float)x[i], -MAX_INTEGER, MAX_INTEGER); \
    }
#define TO_INTEGERS(type)                                                      \
    KERNEL void to_##type(type *y, const float *x, const struct integers *p) { \
        for (int i = 0; i < p->size; i++) y[i] = (type)x[i];                   \
    }
