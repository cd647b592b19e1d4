// Flash attention for heads of width 64, over vectors of any width: in float32 for AVX-512, AVX2
// and NEON, or with -DBF16 in bfloat16 for AVX-512.
//
// Tensors are [batch, length, heads, 64]. The keys' length is a multiple of 64; the queries' is
// any. One thread owns one head of one sequence, so results do not depend on the thread count.
// Operands are arrays of 32-bit words, each one float32 or two neighbouring bfloat16s.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A product keeps 4 rows of ACROSS vectors in registers. -DLANES tries any width on any machine.
#ifndef LANES
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX2__
#define LANES 8
#else
#define LANES 4
#endif
#endif
#if defined __AVX512F__ && LANES == 16
#define AVX512
#endif
#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { T = 64, ACROSS = LANES == 8 ? 2 : 4, PANEL = ACROSS * LANES };  // A tile is T x T.

#define INLINE static inline __attribute__((always_inline))
#define FOUR(i) _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++)
#define VECTORS(j) _Pragma("GCC unroll 4") for (int j = 0; j < ACROSS; j++)
#define PANELS(p) for (int p = 0; p < T; p += PANEL)
#define AT(pointer) (*(floats *)(pointer))
#define SCALE 0.125f                  // 1 / sqrt(64)
#define SCALE2 (SCALE * 1.44269504f)  // The same for powers of 2

typedef uint32_t __attribute__((may_alias)) word;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats maximum(floats a, floats b) {  // A NaN in b stays one.
#if defined AVX512
    return _mm512_max_ps(a, b);
#elif defined __AVX2__ && LANES == 8
    return _mm256_max_ps(a, b);
#else
    words first = (words)(a > b);
    return (floats)(((words)a & first) | ((words)b & ~first));
#endif
}

INLINE float largest(floats v) {
    float top = v[0];
    for (int lane = 1; lane < LANES; lane++) top = v[lane] > top ? v[lane] : top;
    return top;
}

INLINE float sum_of(floats v) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += v[lane];
    return total;
}

// Each type has `multiply_add` on words, `widen` to load a vector, `put` to store two neighbours,
// `put_rows` to store a vector of each of two rows as a right operand, and 2^f for 0 <= f <= 1.
#ifdef BF16
typedef uint16_t number;
enum { PER_WORD = 2, STRIP = 16 };

INLINE floats multiply_add(floats sum, words a, words b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE floats widen(const number *from) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

INLINE void put(void *to, floats first, floats second) {
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE void put_rows(word *to, floats upper, floats lower) {
    __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512i order = _mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001));
    order = _mm512_add_epi32(order, _mm512_set1_epi32(16 << 16));
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(lower, upper);
    _mm512_store_si512(to, _mm512_permutexvar_epi16(order, halves));
}

INLINE floats power_of_fraction(floats f) {  // Within 1e-4, far below bfloat16's rounding
    return ((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f;
}
#else
typedef float number;
enum { PER_WORD = 1, STRIP = 32 };

INLINE floats multiply_add(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }

INLINE floats widen(const number *from) { return AT(from); }

INLINE void put(void *to, floats first, floats second) {
    AT(to) = first;
    AT((float *)to + LANES) = second;
}

INLINE void put_rows(word *to, floats upper, floats lower) {
    AT(to) = upper;
    AT(to + T) = lower;
}

INLINE floats power_of_fraction(floats f) {  // Within 2e-7
    floats high = (0.001876234f * f + 0.008992594f) * f + 0.055823581f;
    return ((high * f + 0.240154545f) * f + 0.693152965f) * f + 0.999999927f;
}
#endif

enum { WORDS = T / PER_WORD, PACKED = T * WORDS };              // In a row, and in a tile
typedef struct { number *data; int64_t batch, row; } Tensor;  // Strides count numbers.
typedef struct { floats v[4][ACROSS]; } Sums;                 // 4 rows of a panel, in registers

INLINE number *head_of(Tensor t, int64_t task, int64_t heads) {
    return t.data + task / heads * t.batch + task % heads * T;
}

// sums += A B, where A's element (row, k) is a[row * down + k * across], and B is a panel of
// `count` rows that lie 64 apart.
INLINE Sums multiply(Sums s, const word *a, int64_t down, int64_t across, const word *b, int count) {
    _Pragma("GCC unroll 4") for (int k = 0; k < count; k++, a += across, b += T) {
        words right[ACROSS];
        VECTORS(j) right[j] = (words)AT(b + LANES * j);
        FOUR(i) {
            words left = (words){0} + a[i * down];
            VECTORS(j) s.v[i][j] = multiply_add(s.v[i][j], left, right[j]);
        }
    }
    return s;
}

INLINE Sums zeros(void) {
    Sums s;
    FOUR(i) VECTORS(j) s.v[i][j] = (floats){0};
    return s;
}

// The same for `rows` whole rows of sums in memory.
INLINE void accumulate(float *sums, int rows, const word *a, int64_t down, int64_t across,
                       const word *b, int count) {
    for (int r = 0; r < rows; r += 4, sums += 4 * T) PANELS(p) {
        Sums s;
        FOUR(i) VECTORS(j) s.v[i][j] = AT(sums + i * T + p + LANES * j);
        s = multiply(s, a + r * down, down, across, b + p, count);
        FOUR(i) VECTORS(j) AT(sums + i * T + p + LANES * j) = s.v[i][j];
    }
}

// 2^x. Below 2^-60 it gives that, because products of denormal numbers are a hundred times slower.
INLINE floats power_of_two(floats x) {
    x = maximum((floats){0} - 60, x);
#ifdef AVX512
    floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(power_of_fraction(f), x);
#else
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the lowest bits.
    const float rounding = 12582912.f + 127;
    floats whole = (x - 0.5f) + rounding;
    return power_of_fraction(x - (whole - rounding)) * (floats)((words)whole << 23);
#endif
}

// Lay rows out as the right operand of a product that sums over the rows.
static void pack_rows(word *to, const number *from, int64_t stride, int64_t rows) {
    for (int64_t r = 0; r < rows; r += 2, to += 2 * WORDS, from += 2 * stride)
        for (int j = 0; j < T; j += LANES) put_rows(to + j, widen(from + j), widen(from + stride + j));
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
    for (int j = 0; j < T; j += 2 * LANES) put(to + j, AT(from + j) * scale, AT(from + j + LANES) * scale);
}

// Start to load 4 rows, which take as long to arrive from memory as a product of 4 rows takes.
INLINE void fetch(const float *rows) {
    for (int j = 0; j < 4 * T; j += 16) __builtin_prefetch(rows + j, 0, 2);
}

// Where a head's kept weights hold those of a query for 64 keys. They lie tile after tile.
INLINE float *kept_at(float *kept, int64_t keys, int64_t query, int64_t key) {
    return kept + (query / T * keys + key + query % T) * T;
}

// `normaliser` [batch, heads, queries] receives log2 of each row's sum, from which the backward
// pass computes the weights again. In float32 it can read them instead: `kept` is NULL, or has
// room for each head's, in whole tiles. Both passes return 1 if memory ran out.
int forward(Tensor q, Tensor k, Tensor v, Tensor out, float *normaliser, float **kept,
            int64_t batch, int64_t heads, int64_t queries, int64_t keys, int threads) {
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
            _Alignas(64) floats tops[STRIP];
            float totals[STRIP];
            for (int r = 0; r < padded; r++) tops[r] = (floats){0} - INFINITY;
            for (int64_t c = 0; c < keys; c += T)
                for (int r = 0; r < padded; r += 4) PANELS(p) {
                    Sums s = multiply(zeros(), query + r * WORDS, WORDS, 1, key + c * WORDS + p, WORDS);
                    FOUR(i) VECTORS(j) {
                        AT(scores + (r + i) * wide + c + p + LANES * j) = s.v[i][j];
                        tops[r + i] = maximum(tops[r + i], s.v[i][j]);
                    }
                }
            for (int r = 0; r < padded; r++) {
                float top = largest(tops[r]) * SCALE2;
                floats total = {0};
                for (int64_t c = 0; c < keys; c += 2 * LANES) {
                    floats a = power_of_two(AT(scores + r * wide + c) * SCALE2 - top);
                    floats b = power_of_two(AT(scores + r * wide + c + LANES) * SCALE2 - top);
                    total += a + b;
                    put(weights + (r * wide + c) / PER_WORD, a, b);
                }
                totals[r] = sum_of(total);
                if (r < rows) normaliser[task * queries + first + r] = top + log2f(totals[r]);
            }
            memset(mixed, 0, sizeof mixed);
            for (int64_t c = 0; c < keys; c += T)
                for (int r = 0; r < padded; r += 4) {
                    if (kept) fetch(kept_at(kept[task], keys, first + r, c));
                    accumulate(mixed + r * T, 4, weights + (r * wide + c) / PER_WORD,
                               wide / PER_WORD, 1, value + c * WORDS, WORDS);
                    if (kept) FOUR(i)
                        put_row((number *)kept_at(kept[task], keys, first + r + i, c),
                                scores + (r + i) * wide + c, 1 / totals[r + i]);
                }
            for (int r = 0; r < rows; r++)
                put_row(head_of(out, task, heads) + (first + r) * out.row, mixed + r * T, 1 / totals[r]);
        }
        free(key);
    }
    return failed;
}

int backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor d_out, Tensor d_q, Tensor d_k,
             Tensor d_v, const float *normaliser, float **kept, int64_t batch, int64_t heads,
             int64_t queries, int64_t keys, int threads) {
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
        _Alignas(64) float d_query[T * T], unrounded[T * T], shift[T], mean[T];
        if (!kept) pack_columns(key_columns, head_of(k, task, heads), k.row, keys);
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
                floats dot = {0};
                for (int j = 0; j < T; j += LANES) dot += widen(result + j) * widen((number *)slope + r * T + j);
                mean[r] = sum_of(dot);  // Of the weights' gradients, by weight
                shift[r] = normaliser[task * queries + first + r];
            }
            memset(d_query, 0, sizeof d_query);
            for (int64_t c = 0; c < keys; c += T) {
                float *weights = kept ? kept_at(kept[task], keys, first, c) : unrounded;
                // One product after the other, so that its right operand stays in a small L1 cache
                for (int r = 0; !kept && r < padded; r += 4) PANELS(p) {
                    Sums s = multiply(zeros(), query + r * WORDS, WORDS, 1, key_columns + c * WORDS + p, WORDS);
                    FOUR(i) VECTORS(j) {
                        int column = p + LANES * j;
                        s.v[i][j] = power_of_two(s.v[i][j] * SCALE2 - shift[r + i]);
                        AT(weights + (r + i) * T + column) = s.v[i][j];
                        if (i % 2 && PER_WORD == 2)
                            put_rows(weight_rows + (r + i - 1) * WORDS + column, s.v[i - 1][j], s.v[i][j]);
                    }
                }
                accumulate(d_value + c * T, T, PER_WORD == 2 ? weight_rows : (word *)weights, 1, T,
                           slope_rows, padded / PER_WORD);
                for (int r = 0; r < padded; r += 4) PANELS(p) {
                    if (kept && !p) fetch(weights + (T + r) * T);  // The next tile's
                    Sums s = multiply(zeros(), slope + r * WORDS, WORDS, 1, value_columns + c * WORDS + p, WORDS);
                    FOUR(i) VECTORS(j) {
                        int column = p + LANES * j;
                        s.v[i][j] = (s.v[i][j] - mean[r + i]) * AT(weights + (r + i) * T + column);
                        if (i % 2)
                            put_rows(d_score_rows + (r + i - 1) * WORDS + column, s.v[i - 1][j], s.v[i][j]);
                        if (j % 2 && PER_WORD == 2)
                            put(d_scores + (r + i) * WORDS + (column - LANES) / 2, s.v[i][j - 1], s.v[i][j]);
                    }
                }
                accumulate(d_query, padded, d_scores, WORDS, 1, key_rows + c * WORDS, WORDS);
                accumulate(d_key + c * T, T, d_score_rows, 1, T, query_rows, padded / PER_WORD);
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
