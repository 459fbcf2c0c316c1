/* Multiplies matrices modulo 2^64, which torch does slowly.
 *
 * The module is optional. kernels.py gets the same bits from torch without it, and compares it with
 * torch before using it. */

#include "_vectors.h"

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
    {"add_matmul", add_matmul, METH_VARARGS, "add_matmul(left, right, out, m, k, n)"},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
