/* Vectors as wide as the processor's, in the extension that gcc and clang share. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

/* The pixels that one block computes at once. Their sums must fit in the registers: there are 32, or else 16. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define ROWS 8
#else
#define ROWS 4
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int ivec __attribute__((vector_size(4 * LANES)));

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE vec splat(float x) { return x - (vec){0}; }

/* The first `count` lanes, or all of them. No byte beyond those is touched. */
INLINE vec load(const float *from, int count) {
    vec v = {0};
    if (count >= LANES) memcpy(&v, from, sizeof v);
#if defined(__AVX512F__)
    else v = __builtin_ia32_loadups512_mask(from, v, (unsigned short)((1u << count) - 1));
#else
    else for (int i = 0; i < count; i++) v[i] = from[i];
#endif
    return v;
}

INLINE void store(float *to, vec v, int count) {
    if (count >= LANES) memcpy(to, &v, sizeof v);
#if defined(__AVX512F__)
    else __builtin_ia32_storeups512_mask(to, v, (unsigned short)((1u << count) - 1));
#else
    else for (int i = 0; i < count; i++) to[i] = v[i];
#endif
}

INLINE vec choose(ivec test, vec yes, vec no) { return (vec)((test & (ivec)yes) | (~test & (ivec)no)); }
INLINE vec to_boolean(ivec test) { return choose(test, splat(1), splat(0)); }

/* NaN stays NaN. So it does in these two instructions, which the compilers do not find by themselves. */
INLINE vec clamp(vec x, float low, float high) {
#if defined(__AVX__)
    __asm__("vmaxps %2, %1, %0" : "=v"(x) : "v"(splat(low)), "v"(x));
    __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(splat(high)), "v"(x));
    return x;
#else
    x = choose(x < low, splat(low), x);
    return choose(x > high, splat(high), x);
#endif
}

INLINE float sum_of_lanes(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

/* exp(x) = 2^n exp(r), where r = x - n ln 2 is small enough for a short Taylor series. */
INLINE vec exponential(vec x) {
    const float whole = 12582912.0f; /* adding 1.5 * 2^23 rounds to an integer, which lands in the low bits */
    vec within = clamp(x, -104.0f, 89.0f), shifted = within * 1.44269504f + whole;
    ivec n = (ivec)shifted - (ivec)splat(whole);
    vec steps = __builtin_convertvector(n, vec), r = within - steps * 0.693359375f + steps * 2.12194440e-4f;
    vec series = splat(1 / 5040.0f);
    const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    n = (ivec)choose(x == x, (vec)n, splat(0));
    ivec half = n / 2; /* in two factors, so that neither overflows */
    return series * (vec)((half + 127) * 0x800000) * (vec)((n - half + 127) * 0x800000);
}
