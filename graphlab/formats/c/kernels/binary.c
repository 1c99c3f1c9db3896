/* Arithmetic on two tensors. A stride of 0 repeats an operand along that axis, and the last stride is 0 or 1. */
struct binary { int sizes[5], first[5], second[5]; };

INLINE vec add_of(vec a, vec b) { return a + b; }
INLINE vec sub_of(vec a, vec b) { return a - b; }
INLINE vec mul_of(vec a, vec b) { return a * b; }
INLINE vec div_of(vec a, vec b) { return a / b; }
INLINE vec maximum_of(vec a, vec b) { return choose((a > b) | (a != a), a, b); }
INLINE vec minimum_of(vec a, vec b) { return choose((a < b) | (a != a), a, b); }
INLINE vec prelu_of(vec a, vec b) { return choose(a < 0, a * b, a); }
INLINE vec equal_of(vec a, vec b) { return to_boolean(a == b); }
INLINE vec not_equal_of(vec a, vec b) { return to_boolean(a != b); }
INLINE vec less_of(vec a, vec b) { return to_boolean(a < b); }
INLINE vec less_equal_of(vec a, vec b) { return to_boolean(a <= b); }
INLINE vec greater_of(vec a, vec b) { return to_boolean(a > b); }
INLINE vec greater_equal_of(vec a, vec b) { return to_boolean(a >= b); }
INLINE vec keep_if_of(vec a, vec b) { return choose(b != 0, a, splat(0)); }
INLINE vec keep_unless_of(vec a, vec b) { return choose(b == 0, a, splat(0)); }
INLINE vec merge_bits_of(vec a, vec b) { return (vec)((ivec)a | (ivec)b); }
INLINE vec fmod_of(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a[i] = fmodf(a[i], b[i]);
    return a;
}
INLINE vec mod_of(vec a, vec b) { /* with the sign of the divisor */
    vec remainder = fmod_of(a, b);
    return choose((remainder != 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder);
}
INLINE vec pow_of(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a[i] = powf(a[i], b[i]);
    return a;
}

#define OFFSET(strides) ((size_t)i * strides[0] + (size_t)j * strides[1] + (size_t)k * strides[2] + (size_t)l * strides[3])
#define BINARY(name)                                                                                   \
    KERNEL void binary_##name(float *y, const float *first, const float *second, const struct binary *p) { \
        const struct binary q = *p;                                                                    \
        for (int i = 0; i < q.sizes[0]; i++)                                                           \
            for (int j = 0; j < q.sizes[1]; j++)                                                       \
                for (int k = 0; k < q.sizes[2]; k++)                                                   \
                    for (int l = 0; l < q.sizes[3]; l++, y += q.sizes[4]) {                            \
                        const float *a = first + OFFSET(q.first), *b = second + OFFSET(q.second);      \
                        for (int m = 0, left = q.sizes[4]; left > 0; m += LANES, left -= LANES)        \
                            store(y + m, name##_of(q.first[4] ? load(a + m, left) : splat(*a),         \
                                                   q.second[4] ? load(b + m, left) : splat(*b)), left); \
                    }                                                                                  \
    }
