/* Two loops that torch runs slowly: drawing masks, and multiplying matrices modulo 2^64.
 *
 * The module is optional. masks.py and kernels.py get the same bits from torch without it, and
 * compare it with torch before they use it. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* One build serves every x86-64 processor: the loader picks the widest variant that runs. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define WIDEST __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define WIDEST
#endif
#define INLINE static inline __attribute__((always_inline))

/* ---- Masks: torch.randint(-2**63, 2**63 - 1) on a CPU generator, which is MT19937 ---- */

enum { WORDS = 624, LAG = 397 };
enum { SET, ADD, SUB, XOR, SKIP }; /* as in masks.Op */

/* The start of what torch.Generator.get_state() returns. */
typedef struct {
    uint64_t seed;
    int32_t left; /* one more than the number of unread words */
    int32_t seeded;
    uint64_t next;
    uint64_t words[WORDS];
} TorchState;

INLINE uint32_t twisted(uint32_t upper, uint32_t lower, uint32_t lagged) {
    uint32_t joined = (upper & 0x80000000u) | (lower & 0x7fffffffu);
    return lagged ^ (joined >> 1) ^ (-(joined & 1u) & 0x9908b0dfu);
}

#define TWICE(half) (UINT64_C(0x100000001) * (half))

/* Tempers two words at once. The first is the mask's upper half; this assumes little-endian. */
INLINE uint64_t mask_from(const uint32_t *pair) {
    uint64_t bits;
    memcpy(&bits, pair, sizeof bits);
    bits = bits << 32 | bits >> 32;
    bits ^= (bits >> 11) & TWICE(UINT32_MAX >> 11);
    bits ^= (bits << 7) & TWICE(0x9d2c5680u);
    bits ^= (bits << 15) & TWICE(0xefc60000u);
    bits ^= (bits >> 18) & TWICE(UINT32_MAX >> 18);
    return (bits == UINT64_MAX ? 0 : bits) ^ (UINT64_C(1) << 63); /* bits % (2^64 - 1) - 2^63 */
}

/* The sequence is laid out in a line, the last block and then the new one, so that the twist is
 * one loop and a mask that straddles two blocks needs no special case. */
WIDEST static void mix_masks(TorchState *state, int op, uint64_t *restrict out, size_t count) {
    uint32_t line[2 * WORDS] __attribute__((aligned(64)));
    uint32_t *block = line + WORDS;
    size_t unread = (size_t)state->left - 1;

    for (int i = 0; i < WORDS; i++) block[i] = (uint32_t)state->words[i];
    while (count > 0) {
        if (unread < 2) {
            memcpy(line, block, WORDS * sizeof *block);
            for (int i = 0; i < WORDS; i++) block[i] = twisted(line[i], line[i + 1], line[i + LAG]);
            unread += WORDS;
        }
        size_t masks = unread / 2 < count ? unread / 2 : count;
        const uint32_t *words = block + WORDS - unread;
        if (op == SET) for (size_t i = 0; i < masks; i++) out[i] = mask_from(words + 2 * i);
        if (op == ADD) for (size_t i = 0; i < masks; i++) out[i] += mask_from(words + 2 * i);
        if (op == SUB) for (size_t i = 0; i < masks; i++) out[i] -= mask_from(words + 2 * i);
        if (op == XOR) for (size_t i = 0; i < masks; i++) out[i] ^= mask_from(words + 2 * i);
        out += masks;
        unread -= 2 * masks;
        count -= masks;
        state->left = (int32_t)unread + 1;
        state->next = WORDS - unread;
    }
    for (int i = 0; i < WORDS; i++) state->words[i] = block[i];
}

static int is_aligned(const Py_buffer *buffer) { return (uintptr_t)buffer->buf % 8 == 0; }

static PyObject *mix(PyObject *module, PyObject *args) {
    Py_buffer state, out;
    int op;
    if (!PyArg_ParseTuple(args, "w*iw*", &state, &op, &out)) return NULL;
    TorchState *generator = state.buf;
    int fits = state.len >= (Py_ssize_t)sizeof *generator && is_aligned(&state) &&
               is_aligned(&out) && generator->left >= 1 && generator->left <= WORDS;
    if (fits) mix_masks(generator, op, out.buf, (size_t)out.len / 8);
    PyBuffer_Release(&state);
    PyBuffer_Release(&out);
    if (!fits) return PyErr_Format(PyExc_ValueError, "not the state of torch's CPU generator");
    Py_RETURN_NONE;
}

/* ---- Matrix products: out[m, n] += left[m, k] @ right[k, n], all in row order ---- */

/* A tile of ROWS x COLUMNS sums stays in registers, and a panel of `right` in the nearest cache. */
enum { LANES = 8, VECTORS = 4, ROWS = 4, COLUMNS = VECTORS * LANES, DEPTH = 128 };
typedef uint64_t Vector __attribute__((vector_size(8 * LANES), may_alias));
typedef uint64_t Row[COLUMNS];

/* Sets `tile` to `factors` times the first `depth` rows of `panel`, in at least `columns` columns. */
typedef void TileProduct(const uint64_t *factors[ROWS], const Row *panel, size_t depth,
                         size_t columns, Row *tile);

WIDEST static void whole_words(const uint64_t *factors[ROWS], const Row *panel, size_t depth,
                               size_t columns, Row *tile) {
    Vector sums[ROWS][VECTORS] = {0};
    for (size_t d = 0; d < depth; d++)
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < VECTORS; v++)
                sums[r][v] += ((const Vector *)panel[d])[v] * factors[r][d];
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) memcpy(&tile[r][v * LANES], &sums[r][v], sizeof(Vector));
}

#if defined(__x86_64__)
#include <immintrin.h>

/* AVX2 multiplies only halves of words. Modulo 2^64, a b = a_low b_low + 2^32 (a_low b_high +
 * a_high b_low), and the bracket matters only modulo 2^32. One pass sums each kind of term. */
__attribute__((target("avx2"))) INLINE void sum_halves(int crossed, const uint64_t *factors[ROWS],
                                                       const Row *panel, size_t depth,
                                                       size_t column, __m256i sums[ROWS][2]) {
    for (size_t d = 0; d < depth; d++)
        for (int v = 0; v < 2; v++) {
            __m256i b = _mm256_load_si256((const __m256i *)&panel[d][column] + v);
            if (crossed) b = _mm256_shuffle_epi32(b, _MM_SHUFFLE(2, 3, 0, 1));
            for (int r = 0; r < ROWS; r++) {
                __m256i a = _mm256_set1_epi64x((int64_t)factors[r][d]);
                sums[r][v] = crossed ? _mm256_add_epi32(sums[r][v], _mm256_mullo_epi32(a, b))
                                     : _mm256_add_epi64(sums[r][v], _mm256_mul_epu32(a, b));
            }
        }
}

__attribute__((target("avx2"))) static void half_words(const uint64_t *factors[ROWS],
                                                       const Row *panel, size_t depth,
                                                       size_t columns, Row *tile) {
    for (size_t column = 0; column < columns; column += 8) {
        __m256i sums[ROWS][2] = {0};
        sum_halves(1, factors, panel, depth, column, sums);
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < 2; v++) {
                __m256i bracket = _mm256_add_epi64(sums[r][v], _mm256_srli_epi64(sums[r][v], 32));
                sums[r][v] = _mm256_slli_epi64(bracket, 32);
            }
        sum_halves(0, factors, panel, depth, column, sums);
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < 2; v++)
                _mm256_storeu_si256((__m256i *)&tile[r][column] + v, sums[r][v]);
    }
}
#endif

static TileProduct *best_tile_product(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && !__builtin_cpu_supports("avx512dq")) return half_words;
#endif
    return whole_words;
}

INLINE size_t at_most(size_t limit, size_t value) { return value < limit ? value : limit; }

WIDEST static void add_product(const uint64_t *left, const uint64_t *right, uint64_t *out,
                               size_t m, size_t k, size_t n) {
    TileProduct *multiply = best_tile_product();
    Row panel[DEPTH] __attribute__((aligned(64))) = {0};
    for (size_t inner = 0; inner < k; inner += DEPTH) {
        size_t depth = at_most(DEPTH, k - inner);
        for (size_t column = 0; column < n; column += COLUMNS) {
            size_t columns = at_most(COLUMNS, n - column);
            for (size_t d = 0; d < depth; d++)
                memcpy(panel[d], right + (inner + d) * n + column, 8 * columns);
            for (size_t row = 0; row < m; row += ROWS) {
                /* A tile that overhangs the matrix repeats its last row and drops those sums. */
                size_t rows = at_most(ROWS, m - row);
                const uint64_t *factors[ROWS];
                for (size_t r = 0; r < ROWS; r++)
                    factors[r] = left + (row + at_most(rows - 1, r)) * k + inner;
                Row tile[ROWS];
                multiply(factors, panel, depth, columns, tile);
                for (size_t r = 0; r < rows; r++)
                    for (size_t c = 0; c < columns; c++)
                        out[(row + r) * n + column + c] += tile[r][c];
            }
        }
    }
}

static int holds(const Py_buffer *buffer, Py_ssize_t rows, Py_ssize_t columns) {
    Py_ssize_t count = buffer->len / 8;
    return is_aligned(buffer) && columns > 0 && count % columns == 0 && count / columns == rows;
}

static PyObject *add_matmul(PyObject *module, PyObject *args) {
    Py_buffer left, right, out;
    Py_ssize_t m, k, n;
    if (!PyArg_ParseTuple(args, "y*y*w*nnn", &left, &right, &out, &m, &k, &n)) return NULL;
    int fits = holds(&left, m, k) && holds(&right, k, n) && holds(&out, m, n);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        add_product(left.buf, right.buf, out.buf, (size_t)m, (size_t)k, (size_t)n);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    PyBuffer_Release(&out);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the matrices do not have the given sizes");
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"mix", mix, METH_VARARGS, "mix(state, op, out): combines the next masks into out."},
    {"add_matmul", add_matmul, METH_VARARGS, "add_matmul(left, right, out, m, k, n)"},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
