/* Functions of one number. `a` and `b` are their settings, if they have any. The result may overwrite the input. */
struct unary { int size; float a, b; };

#define FUNCTION(name, formula)                    \
    INLINE vec name##_of(vec x, float a, float b) { \
        (void)a, (void)b;                          \
        return formula;                            \
    }
#define BY_LIBM(name, function)                                \
    INLINE vec name##_of(vec x, float a, float b) {             \
        (void)a, (void)b;                                      \
        for (int i = 0; i < LANES; i++) x[i] = function(x[i]); \
        return x;                                              \
    }

FUNCTION(abs, (vec)((ivec)x & 0x7fffffff))
FUNCTION(affine, x * a + b)
FUNCTION(clip, clamp(x, a, b))
FUNCTION(exp, exponential(x))
FUNCTION(hard_sigmoid, clamp(x * a + b, 0, 1))
FUNCTION(hard_swish, x * clamp(x * a + b, 0, 1))
FUNCTION(leaky_relu, choose(x < 0, x * a, x))
FUNCTION(elu, choose(x < 0, a * (exponential(x * b) - 1), x))
FUNCTION(is_either, to_boolean((x == a) | (x == b)))
FUNCTION(shrink, choose(x < -a, x + b, choose(x > a, x - b, splat(0))))
FUNCTION(sign, choose(x != x, x, to_boolean(x > 0) - to_boolean(x < 0)))
FUNCTION(softsign, x / (1 + abs_of(x, 0, 0)))
FUNCTION(threshold, choose(x > a, x, splat(0)))
FUNCTION(nan_to, choose(x != x, (vec){0} + a, x))
FUNCTION(reciprocal, 1 / x)
FUNCTION(sigmoid, 1 / (1 + exponential(-x)))
FUNCTION(square, x * x)
FUNCTION(swish, x / (1 + exponential(-x)))
BY_LIBM(acos, acosf)
BY_LIBM(acosh, acoshf)
BY_LIBM(asin, asinf)
BY_LIBM(asinh, asinhf)
BY_LIBM(atan, atanf)
BY_LIBM(atanh, atanhf)
BY_LIBM(cosh, coshf)
BY_LIBM(sinh, sinhf)
BY_LIBM(tan, tanf)
BY_LIBM(trunc, truncf)
BY_LIBM(ceil, ceilf)
BY_LIBM(cos, cosf)
BY_LIBM(floor, floorf)
BY_LIBM(log, logf)
BY_LIBM(log1p, log1pf)
BY_LIBM(round, rintf)
BY_LIBM(sin, sinf)
BY_LIBM(sqrt, sqrtf)
FUNCTION(softplus, clamp(x, 0, INFINITY) + log1p_of(exponential(-abs_of(x, 0, 0)), 0, 0))

/* Near zero these two take their Taylor series, as the other formula would subtract almost equal numbers. */
INLINE vec tanh_of(vec x, float a, float b) {
    vec s = x * x, series = x * (1 + s * (-1 / 3.0f + s * (2 / 15.0f + s * (-17 / 315.0f + s * (62 / 2835.0f)))));
    return choose(abs_of(x, a, b) < 0.3f, series, 1 - 2 / (exponential(2 * x) + 1));
}

/* Further out it is formula 7.1.26 of Abramowitz and Stegun. */
INLINE vec erf_of(vec x, float a, float b) {
    vec s = x * x, size = abs_of(x, a, b), t = 1 / (1 + 0.3275911f * size);
    vec series = 1.12837917f * x * (1 + s * (-1 / 3.0f + s * (0.1f + s * (-1 / 42.0f + s * (1 / 216.0f - s / 1320)))));
    vec rest = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec far = 1 - rest * exponential(-s);
    return choose(size < 0.5f, series, choose(x < 0, -far, far));
}

FUNCTION(gelu, 0.5f * x * (1 + erf_of(x * 0.707106781f, 0, 0)))
FUNCTION(gelu_tanh, 0.5f * x * (1 + tanh_of(0.797884561f * (x + 0.044715f * x * x * x), 0, 0)))
FUNCTION(mish, x * tanh_of(softplus_of(x, 0, 0), 0, 0))

#define UNARY(name)                                                                         \
    KERNEL void unary_##name(float *y, const float *x, const struct unary *p) {             \
        const struct unary q = *p;                                                          \
        for (int i = 0; i < q.size; i += LANES)                                             \
            store(y + i, name##_of(load(x + i, q.size - i), q.a, q.b), q.size - i);         \
    }
