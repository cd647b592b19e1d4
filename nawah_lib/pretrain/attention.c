// Flash attention for heads of width 64 on CPUs with AVX-512: in float32, or with -DBF16 in bfloat16.
//
// Tensors are [batch, length, heads, 64]. The keys' length is a multiple of 64; the queries' is
// any. One thread owns one head of one sequence, so results do not depend on the thread count.
// Operands are arrays of 32-bit words, each one float32 or two neighbouring bfloat16s.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define FOUR(i) _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++)
#define SCALE 0.125f                  // 1 / sqrt(64)
#define SCALE2 (SCALE * 1.44269504f)  // The same for powers of 2

enum { T = 64 };  // A tile is T x T.
typedef uint32_t __attribute__((may_alias)) word;

// Each type has `multiply_add` on words, `widen` to load 16 numbers, `put` to store 32 neighbours,
// `put_rows` to store 16 columns of two rows as a right operand, and 2^f for 0 <= f < 1.
#ifdef BF16
typedef uint16_t number;
enum { PER_WORD = 2, STRIP = 16 };

INLINE __m512 multiply_add(__m512 sum, __m512i a, __m512i b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE __m512 widen(const number *from) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

INLINE void put(void *to, __m512 first, __m512 second) {
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE void put_rows(word *to, __m512 upper, __m512 lower) {
    __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512i order = _mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001));
    order = _mm512_add_epi32(order, _mm512_set1_epi32(16 << 16));
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(lower, upper);
    _mm512_store_si512(to, _mm512_permutexvar_epi16(order, halves));
}

INLINE __m512 power_of_fraction(__m512 f) {  // Within 1e-4, far below bfloat16's rounding
    return ((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f;
}
#else
typedef float number;
enum { PER_WORD = 1, STRIP = 32 };

INLINE __m512 multiply_add(__m512 sum, __m512i a, __m512i b) {
    return _mm512_fmadd_ps((__m512)a, (__m512)b, sum);
}

INLINE __m512 widen(const number *from) { return _mm512_loadu_ps(from); }

INLINE void put(void *to, __m512 first, __m512 second) {
    _mm512_storeu_ps(to, first);
    _mm512_storeu_ps((float *)to + 16, second);
}

INLINE void put_rows(word *to, __m512 upper, __m512 lower) {
    _mm512_store_ps(to, upper);
    _mm512_store_ps(to + T, lower);
}

INLINE __m512 power_of_fraction(__m512 f) {  // Within 2e-7
    __m512 high = (0.001876234f * f + 0.008992594f) * f + 0.055823581f;
    return ((high * f + 0.240154545f) * f + 0.693152965f) * f + 0.999999927f;
}
#endif

enum { WORDS = T / PER_WORD, PACKED = T * WORDS };              // In a row, and in a tile
typedef struct { number *data; int64_t batch, row; } Tensor;  // Strides count numbers.
typedef struct { __m512 v[4][4]; } Sums;                      // 4 rows of 64 floats, in registers

INLINE number *head_of(Tensor t, int64_t task, int64_t heads) {
    return t.data + task / heads * t.batch + task % heads * T;
}

// sums += A B, where A's element (row, k) is a[row * down + k * across] and B is [count][64].
INLINE Sums multiply(Sums s, const word *a, int64_t down, int64_t across, const word *b, int count) {
    for (int k = 0; k < count; k++, a += across, b += T) {
        __m512i right[4];
        FOUR(j) right[j] = _mm512_load_si512(b + 16 * j);
        FOUR(i) {
            __m512i left = _mm512_set1_epi32(a[i * down]);
            FOUR(j) s.v[i][j] = multiply_add(s.v[i][j], left, right[j]);
        }
    }
    return s;
}

INLINE Sums zeros(void) {
    Sums s;
    FOUR(i) FOUR(j) s.v[i][j] = _mm512_setzero_ps();
    return s;
}

// The same for `rows` rows of sums in memory.
INLINE void accumulate(float *sums, int rows, const word *a, int64_t down, int64_t across,
                       const word *b, int count) {
    for (int r = 0; r < rows; r += 4, sums += 4 * T) {
        Sums s;
        FOUR(i) FOUR(j) s.v[i][j] = _mm512_load_ps(sums + i * T + 16 * j);
        s = multiply(s, a + r * down, down, across, b, count);
        FOUR(i) FOUR(j) _mm512_store_ps(sums + i * T + 16 * j, s.v[i][j]);
    }
}

// 2^x. Below 2^-60 it gives that, because products of denormal numbers are a hundred times slower.
INLINE __m512 power_of_two(__m512 x) {
    x = _mm512_max_ps(_mm512_set1_ps(-60), x);  // In this order, a NaN stays one.
    __m512 f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(power_of_fraction(f), x);
}

// Lay rows out as the right operand of a product that sums over the rows.
static void pack_rows(word *to, const number *from, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; r += 2, to += 2 * WORDS, from += 2 * stride)
        FOUR(j) put_rows(to + 16 * j, widen(from + 16 * j), widen(from + stride + 16 * j));
}

// Lay each 64 rows out as the right operand of a product that sums over the columns.
static void pack_columns(word *to, const number *from, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; r++)
        for (int k = 0; k < WORDS; k++)
            to[r / T * PACKED + k * T + r % T] = ((const word *)(from + r * stride))[k];
}

// Copy `rows` rows, and pad them with zeros to a multiple of 4, which is returned.
static int gather(word *to, const number *from, int64_t stride, int rows) {
    int padded = (rows + 3) / 4 * 4;
    for (int r = 0; r < rows; r++) memcpy(to + r * WORDS, from + r * stride, T * sizeof(number));
    memset(to + rows * WORDS, 0, (padded - rows) * T * sizeof(number));
    return padded;
}

INLINE void put_row(number *to, const float *from, float scale) {
    for (int j = 0; j < T; j += 32)
        put(to + j, _mm512_load_ps(from + j) * scale, _mm512_load_ps(from + j + 16) * scale);
}

// `normaliser` [batch, heads, queries] receives log2 of each row's sum, for the backward pass.
// Both passes return 1 if memory ran out.
int forward(Tensor q, Tensor k, Tensor v, Tensor out, float *normaliser, int64_t batch,
            int64_t heads, int64_t queries, int64_t keys, int threads) {
    int failed = 0;
    const int64_t wide = keys + 32;  // Rows a power of two apart would share their cache sets.
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < batch * heads; task++) {
        word *key = aligned_alloc(64, sizeof(word) * (2 * keys * WORDS + 2 * STRIP * wide));
        if (!key) { failed = 1; continue; }
        word *value = key + keys * WORDS, *weights = value + keys * WORDS;
        float *scores = (float *)weights + (PER_WORD - 1) * STRIP * wide;  // In float32, in place
        _Alignas(64) word query[STRIP * WORDS];
        _Alignas(64) float mixed[STRIP * T];
        pack_columns(key, head_of(k, task, heads), k.row, keys);
        pack_rows(value, head_of(v, task, heads), v.row, keys);
        for (int64_t first = 0; first < queries; first += STRIP) {
            int rows = queries - first < STRIP ? queries - first : STRIP;
            int padded = gather(query, head_of(q, task, heads) + first * q.row, q.row, rows);
            __m512 tops[STRIP];
            float totals[STRIP];
            for (int r = 0; r < padded; r++) tops[r] = _mm512_set1_ps(-INFINITY);
            for (int64_t c = 0; c < keys; c += T)
                for (int r = 0; r < padded; r += 4) {
                    Sums s = multiply(zeros(), query + r * WORDS, WORDS, 1, key + c * WORDS, WORDS);
                    FOUR(i) FOUR(j) {
                        _mm512_store_ps(scores + (r + i) * wide + c + 16 * j, s.v[i][j]);
                        tops[r + i] = _mm512_max_ps(tops[r + i], s.v[i][j]);
                    }
                }
            for (int r = 0; r < padded; r++) {
                float top = _mm512_reduce_max_ps(tops[r]) * SCALE2;
                __m512 total = _mm512_setzero_ps();
                for (int64_t c = 0; c < keys; c += 32) {
                    __m512 a = power_of_two(_mm512_load_ps(scores + r * wide + c) * SCALE2 - top);
                    __m512 b = power_of_two(_mm512_load_ps(scores + r * wide + c + 16) * SCALE2 - top);
                    total += a + b;
                    put(weights + (r * wide + c) / PER_WORD, a, b);
                }
                totals[r] = _mm512_reduce_add_ps(total);
                if (r < rows) normaliser[task * queries + first + r] = top + log2f(totals[r]);
            }
            memset(mixed, 0, sizeof mixed);
            for (int64_t c = 0; c < keys; c += T)
                accumulate(mixed, padded, weights + c / PER_WORD, wide / PER_WORD, 1,
                           value + c * WORDS, WORDS);
            for (int r = 0; r < rows; r++)
                put_row(head_of(out, task, heads) + (first + r) * out.row, mixed + r * T, 1 / totals[r]);
        }
        free(key);
    }
    return failed;
}

int backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor d_out, Tensor d_q, Tensor d_k,
             Tensor d_v, const float *normaliser, int64_t batch, int64_t heads, int64_t queries,
             int64_t keys, int threads) {
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < batch * heads; task++) {
        word *key_columns = aligned_alloc(64, sizeof(word) * keys * (3 * WORDS + 2 * T));
        if (!key_columns) { failed = 1; continue; }
        word *key_rows = key_columns + keys * WORDS, *value_columns = key_rows + keys * WORDS;
        float *d_key = (float *)(value_columns + keys * WORDS), *d_value = d_key + keys * T;
        _Alignas(64) word query[PACKED], query_rows[PACKED], slope[PACKED], slope_rows[PACKED];
        _Alignas(64) word weight_rows[PACKED], d_score_rows[PACKED], paired_along_rows[PACKED];
        word *d_scores = PER_WORD == 2 ? paired_along_rows : d_score_rows;
        _Alignas(64) float d_query[T * T], weights[4 * T], shift[T], mean[T];
        pack_columns(key_columns, head_of(k, task, heads), k.row, keys);
        pack_rows(key_rows, head_of(k, task, heads), k.row, keys);
        pack_columns(value_columns, head_of(v, task, heads), v.row, keys);
        memset(d_key, 0, sizeof(float) * 2 * keys * T);
        for (int64_t first = 0; first < queries; first += T) {
            int rows = queries - first < T ? queries - first : T;
            int padded = gather(query, head_of(q, task, heads) + first * q.row, q.row, rows);
            gather(slope, head_of(d_out, task, heads) + first * d_out.row, d_out.row, rows);
            pack_rows(query_rows, (number *)query, T, padded);
            pack_rows(slope_rows, (number *)slope, T, padded);
            for (int r = 0; r < padded; r++) {
                shift[r] = mean[r] = 0;
                if (r >= rows) continue;
                const number *result = head_of(out, task, heads) + (first + r) * out.row;
                __m512 dot = _mm512_setzero_ps();
                FOUR(j) dot += widen(result + 16 * j) * widen((number *)slope + r * T + 16 * j);
                mean[r] = _mm512_reduce_add_ps(dot);  // Of the weights' gradients, by weight
                shift[r] = normaliser[task * queries + first + r];
            }
            memset(d_query, 0, sizeof d_query);
            for (int64_t c = 0; c < keys; c += T) {
                for (int r = 0; r < padded; r += 4) {
                    Sums s = multiply(zeros(), query + r * WORDS, WORDS, 1, key_columns + c * WORDS, WORDS);
                    FOUR(i) FOUR(j) {
                        s.v[i][j] = power_of_two(s.v[i][j] * SCALE2 - shift[r + i]);
                        _mm512_store_ps(weights + i * T + 16 * j, s.v[i][j]);
                        if (i % 2)
                            put_rows(weight_rows + (r + i - 1) * WORDS + 16 * j, s.v[i - 1][j], s.v[i][j]);
                    }
                    s = multiply(zeros(), slope + r * WORDS, WORDS, 1, value_columns + c * WORDS, WORDS);
                    FOUR(i) FOUR(j) {
                        s.v[i][j] = (s.v[i][j] - mean[r + i]) * _mm512_load_ps(weights + i * T + 16 * j);
                        if (i % 2)
                            put_rows(d_score_rows + (r + i - 1) * WORDS + 16 * j, s.v[i - 1][j], s.v[i][j]);
                        if (j % 2 && PER_WORD == 2)
                            put(d_scores + (r + i) * WORDS + 8 * (j - 1), s.v[i][j - 1], s.v[i][j]);
                    }
                }
                accumulate(d_query, padded, d_scores, WORDS, 1, key_rows + c * WORDS, WORDS);
                accumulate(d_key + c * T, T, d_score_rows, 1, T, query_rows, padded / PER_WORD);
                accumulate(d_value + c * T, T, weight_rows, 1, T, slope_rows, padded / PER_WORD);
            }
            for (int r = 0; r < rows; r++)
                put_row(head_of(d_q, task, heads) + (first + r) * d_q.row, d_query + r * T, SCALE);
        }
        for (int64_t r = 0; r < keys; r++) {
            put_row(head_of(d_k, task, heads) + r * d_k.row, d_key + r * T, SCALE);
            put_row(head_of(d_v, task, heads) + r * d_v.row, d_value + r * T, 1);
        }
        free(key_columns);
    }
    return failed;
}
