/* Multiplies matrices modulo 2^64, which torch does slowly.
 *
 * The module is optional. kernels.py gets the same bits from torch without it, and compares it with
 * torch before using it. */

#include "_vectors.h"

#include "_amx.h"

/* ---- Matrix products: out[m, n] += left[m, k] @ right[k, n] ----
 *
 * All are in row order, but `right` may be in column order, as a transposed weight is. */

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

INLINE void add_panel(const uint64_t *left, const Row *panel, uint64_t *out, size_t m, size_t k,
                      size_t n, size_t depth, size_t columns) {
    TileProduct *multiply = best_tile_product();
    for (size_t row = 0; row < m; row += ROWS) {
        /* A tile that overhangs the matrix repeats its last row and drops those sums. */
        size_t rows = at_most(ROWS, m - row);
        const uint64_t *factors[ROWS];
        for (size_t r = 0; r < ROWS; r++) factors[r] = left + (row + at_most(rows - 1, r)) * k;
        Row tile[ROWS];
        multiply(factors, panel, depth, columns, tile);
        for (size_t r = 0; r < rows; r++)
            for (size_t c = 0; c < columns; c++) out[(row + r) * n + c] += tile[r][c];
    }
}

WIDEST static void add_by_tiles(const uint64_t *left, const uint64_t *right, uint64_t *out,
                                size_t m, size_t k, size_t n, int by_columns) {
    Row panel[DEPTH] __attribute__((aligned(64))) = {0};
    size_t down = (k + DEPTH - 1) / DEPTH, across = (n + COLUMNS - 1) / COLUMNS;
    for (size_t place = 0; place < down * across; place++) { /* in the order of memory */
        size_t inner = DEPTH * (by_columns ? place % down : place / across);
        size_t column = COLUMNS * (by_columns ? place / down : place % across);
        size_t depth = at_most(DEPTH, k - inner), columns = at_most(COLUMNS, n - column);
        for (size_t d = 0; d < depth; d++)
            if (by_columns)
                for (size_t c = 0; c < columns; c++)
                    panel[d][c] = right[(column + c) * k + inner + d];
            else
                memcpy(panel[d], right + (inner + d) * n + column, 8 * columns);
        add_panel(left + inner, panel, out + column, m, k, n, depth, columns);
    }
}

/* With few rows on the left, the time goes into fetching `right`. So it is read where it lies,
 * LINES of its rows or columns side by side, in pieces that stay in the nearest cache. */
enum { FEW_ROWS = 12, LINES = 8, PIECE = 384 };

INLINE void add_rows(const uint64_t *restrict factors, const uint64_t *restrict rows,
                     uint64_t *restrict out, size_t lines, size_t length, size_t stride) {
    for (size_t i = 0; i < length; i++) {
        uint64_t sum = out[i];
        for (size_t line = 0; line < lines; line++) sum += factors[line] * rows[line * stride + i];
        out[i] = sum;
    }
}

INLINE void add_dots(const uint64_t *factors, const uint64_t *columns, uint64_t *out, size_t lines,
                     size_t length, size_t stride) {
    uint64_t sums[LINES] = {0};
    for (size_t i = 0; i < length; i++)
        for (size_t line = 0; line < lines; line++)
            sums[line] += factors[i] * columns[line * stride + i];
    for (size_t line = 0; line < lines; line++) out[line] += sums[line];
}

INLINE void add_lines(const uint64_t *left, const uint64_t *right, uint64_t *out, size_t m,
                      size_t k, size_t n, int by_columns, size_t first, size_t lines) {
    size_t stride = by_columns ? k : n;
    for (size_t start = 0; start < stride; start += PIECE) {
        const uint64_t *piece = right + first * stride + start;
        size_t length = at_most(PIECE, stride - start);
        for (size_t r = 0; r < m; r++)
            if (by_columns)
                add_dots(left + r * k + start, piece, out + r * n + first, lines, length, k);
            else
                add_rows(left + r * k + first, piece, out + r * n + start, lines, length, n);
    }
}

WIDEST static void add_by_lines(const uint64_t *left, const uint64_t *right, uint64_t *out,
                                size_t m, size_t k, size_t n, int by_columns) {
    size_t count = by_columns ? n : k, first = 0;
    for (; first + LINES <= count; first += LINES)
        add_lines(left, right, out, m, k, n, by_columns, first, LINES);
    for (; first < count; first++) add_lines(left, right, out, m, k, n, by_columns, first, 1);
}

static int holds(const Py_buffer *buffer, Py_ssize_t rows, Py_ssize_t columns) {
    Py_ssize_t count = buffer->len / 8;
    return is_aligned(buffer) && columns > 0 && count % columns == 0 && count / columns == rows;
}

static PyObject *add_matmul(PyObject *module, PyObject *args) {
    Py_buffer left, right, out;
    Py_ssize_t m, k, n;
    int by_columns, amx;
    if (!PyArg_ParseTuple(args, "y*y*w*nnnpp", &left, &right, &out, &m, &k, &n, &by_columns,
                          &amx))
        return NULL;
    int fits = holds(&left, m, k) && holds(&right, k, n) && holds(&out, m, n);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        if (!(amx && add_by_amx(left.buf, right.buf, out.buf, m, k, n, by_columns)))
            (m <= FEW_ROWS ? add_by_lines : add_by_tiles)(left.buf, right.buf, out.buf, m, k, n,
                                                          by_columns);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    PyBuffer_Release(&out);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the matrices do not have the given sizes");
    Py_RETURN_NONE;
}

/* ---- Elementwise products modulo 2^128: see protocols/wide_ring.py ---- */

INLINE void multiply_words(uint64_t *const *words, size_t count, size_t step) {
    const uint64_t *x_low = words[0], *x_high = words[1], *y_low = words[2], *y_high = words[3];
    uint64_t *low = words[4], *high = words[5];
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++) {
        uint64_t x = x_low[i], y = y_low[i * step];
        high[i] = high_product(x, y) + x * y_high[i * step] + x_high[i] * y;
        low[i] = x * y;
    }
}

WIDEST static void multiply_pairs(uint64_t *const *words, size_t count, int by_one_number) {
    if (by_one_number) multiply_words(words, count, 0);
    else multiply_words(words, count, 1);
}

static PyObject *multiply_wide(PyObject *module, PyObject *args) {
    Py_buffer all[6];
    uint64_t *words[6];
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*w*", all, all + 1, all + 2, all + 3, all + 4, all + 5))
        return NULL;
    int fits = 1, by_one_number = all[2].len == 8;
    for (int i = 0; i < 6; i++) {
        words[i] = all[i].buf;
        fits &= is_aligned(all + i) && all[i].len == (by_one_number && i / 2 == 1 ? 8 : all[0].len);
    }
    if (fits) multiply_pairs(words, all[0].len / 8, by_one_number);
    for (int i = 0; i < 6; i++) PyBuffer_Release(all + i);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");
    Py_RETURN_NONE;
}

INLINE uint64_t entry(Matrix m, size_t row, size_t column, int size) {
    const char *place = m.start + row * m.down + column * m.across;
    return size == 2 ? *(uint16_t *)place : size == 4 ? *(uint32_t *)place : *(uint64_t *)place;
}

/* For thin matrices. A short stretch of the depth at a time stays in the cache in either order. */
static void add_wide_dots(const Matrix all[6], size_t m, size_t k, size_t n) {
    const Matrix x = all[0], x_high = all[1], y = all[2], y_high = all[3];
    for (size_t inner = 0; inner < k; inner += 32) {
        uint64_t *low = (uint64_t *)all[4].start, *high = (uint64_t *)all[5].start;
        for (size_t r = 0; r < m; r++)
            for (size_t c = 0; c < n; c++, low++, high++) {
                unsigned __int128 sum = *low;
                uint64_t crossed = *high;
                for (size_t d = inner; d < at_most(inner + 32, k); d++) {
                    uint64_t a = entry(x, r, d, 8), b = entry(y, d, c, 8);
                    sum += (unsigned __int128)a * b;
                    crossed += a * entry(y_high, d, c, y_high.size) + b * entry(x_high, r, d, x_high.size);
                }
                *low = sum, *high = crossed + (sum >> 64);
            }
    }
}

/* Modulo 2^(64 + shift), for matrices with any strides. False, with nothing done, for large ones
 * where there is no AMX. */
static PyObject *add_wide_matmul(PyObject *module, PyObject *args) {
    PyObject *arrays[6];
    Py_buffer views[6];
    Matrix all[6];
    int shift, held = 0, fits = 1, done = 0;
    if (!PyArg_ParseTuple(args, "OOOOOOi", arrays, arrays + 1, arrays + 2, arrays + 3, arrays + 4,
                          arrays + 5, &shift))
        return NULL;
    for (; fits && held < 6; held++) {
        Py_buffer *view = views + held;
        if (PyObject_GetBuffer(arrays[held], view, held < 4 ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) break;
        int size = view->itemsize, is_lane = held % 2 && held < 4 && (size == 2 || size == 4);
        fits = view->ndim == 2 && (is_lane || (size == 8 && is_aligned(view))) &&
               !memcmp(view->shape, views[held - held % 2].shape, 2 * sizeof *view->shape);
        if (fits) all[held] = (Matrix){view->buf, view->strides[0], view->strides[1], size};
    }
    fits = fits && held == 6 && views[0].shape[1] == views[2].shape[0] &&
           views[4].shape[0] == views[0].shape[0] && views[4].shape[1] == views[2].shape[1];
    if (fits) {
        size_t m = views[0].shape[0], k = views[0].shape[1], n = views[2].shape[1];
        Py_BEGIN_ALLOW_THREADS
        if ((done = at_most(m, at_most(k, n)) <= 3 || m * k * n <= 1 << 14)) add_wide_dots(all, m, k, n);
        else done = add_wide_by_amx(all, m, k, n, shift <= 16 ? 10 : shift <= 32 ? 12 : 16);
        Py_END_ALLOW_THREADS
    }
    while (held--) PyBuffer_Release(views + held);
    if (fits) return PyBool_FromLong(done);
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the matrices do not fit each other");
}

static PyObject *finds_amx(PyObject *module, PyObject *unused) { return PyBool_FromLong(has_amx()); }

static PyMethodDef functions[] = {
    {"add_matmul", add_matmul, METH_VARARGS, NULL},
    {"multiply_wide", multiply_wide, METH_VARARGS, NULL},
    {"add_wide_matmul", add_wide_matmul, METH_VARARGS, NULL},
    {"has_amx", finds_amx, METH_NOARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
