/* The inner loops of lattice encryption. lattice_loops.py defines each one, and is used if this is
 * not built. Residues are computed on as doubles, whose fused multiply-add gives the exact low half
 * of a product: that vectorizes on every processor, as a product of integers does not. */

#include "../../compat/fast/_vectors.h"

typedef unsigned __int128 Wide;
enum { DEGREE = 8192, PRIMES = 5, PRIME_BITS = 43, RUN = 32, BLOCK = 128, MOST_TERMS = 32 };
#define FMA __builtin_fma

/* ---- Whole numbers under 2^51, as doubles ---- */

static const double WHOLE = 0x1.8p52; /* a sum with this is rounded to a whole number */
static const int64_t WHOLE_BITS = 0x4338000000000000;
typedef union { int64_t bits; double real; } Number;
typedef struct { double value, inverse; } Prime;

INLINE double real(int64_t x) { return (Number){.bits = x + WHOLE_BITS}.real - WHOLE; }

INLINE Prime prime(int64_t p) { return (Prime){(double)p, 1 / (double)p}; }

/* Between -p and p, for any x under 2^93. */
INLINE double reduced(double x, Prime p) {
    return FMA(WHOLE - FMA(x, p.inverse, WHOLE), p.value, x);
}

INLINE double times(double x, double y, Prime p) {
    double high = x * y;
    return reduced(high, p) + FMA(x, y, -high);
}

INLINE int64_t residue(double x, Prime p) {
    int64_t near = (Number){.real = reduced(x, p) + WHOLE}.bits - WHOLE_BITS;
    return near + ((near >> 63) & (int64_t)p.value);
}

/* ---- Transforms ---- */

INLINE void stage(double *restrict x, size_t size, size_t half, const double *restrict roots, Prime p,
                  int back) {
    size_t blocks = size / half / 2;
    for (size_t block = 0; block < blocks; block++) {
        double root = roots[blocks + block], *a = x + 2 * half * block, *b = a + half;
#pragma GCC ivdep
        for (size_t i = 0; i < half; i++) {
            double u = a[i], v = back ? b[i] : times(b[i], root, p);
            a[i] = u + v;
            b[i] = back ? times(u - v, root, p) : u - v;
        }
    }
}

/* Short stages vectorize only if their length is a constant. */
INLINE void any_stage(double *x, size_t size, size_t half, const double *roots, Prime p, int back) {
    if (half == 1) stage(x, size, 1, roots, p, back);
    else if (half == 2) stage(x, size, 2, roots, p, back);
    else if (half == 4) stage(x, size, 4, roots, p, back);
    else if (half == 8) stage(x, size, 8, roots, p, back);
    else stage(x, size, half, roots, p, back);
}

WIDEST static void transforms(int64_t *values, size_t count, size_t size, const int64_t *primes,
                              const double *roots, int back) {
    _Alignas(64) double x[DEGREE];
    for (size_t row = 0; row < count; row++, values += size) {
        Prime p = prime(primes[row % PRIMES]);
        const double *own = roots + row % PRIMES * DEGREE;
        for (size_t i = 0; i < size; i++) x[i] = real(values[i]);
        if (back) {
            for (size_t half = 1; half < size; half *= 2) {
                any_stage(x, size, half, own, p, 1);
                if (half == 64) /* sums double at each stage */
                    for (size_t i = 0; i < size; i++) x[i] = reduced(x[i], p);
            }
            double over_size = (1 - p.value) / size;
            for (size_t i = 0; i < size; i++) x[i] = times(x[i], over_size, p);
        } else
            for (size_t half = size / 2; half; half /= 2) any_stage(x, size, half, own, p, 0);
        for (size_t i = 0; i < size; i++) values[i] = residue(x[i], p);
    }
}

/* ---- Sums of products ---- */

/* `high` holds the top of a sum of products, above a constant that fixes its exponent. */
INLINE void run_of_sums(int64_t *sums, double left[][RUN], const int64_t *right, size_t terms,
                        size_t stride, int is_repeated, Prime p) {
    const double above = 0x1.8p94;
    double high[RUN], low[RUN];
    for (int i = 0; i < RUN; i++) high[i] = above, low[i] = real(sums[i]);
    for (size_t term = 0; term < terms; term++, right += stride)
#pragma GCC unroll 4
        for (int lane = 0; lane < RUN; lane += 8)
#pragma GCC unroll 1
            for (int i = lane; i < lane + 8; i++) {
                double x = left[term][i], y = real(right[is_repeated ? 0 : i]);
                double next = FMA(x, y, high[i]);
                low[i] += FMA(x, y, high[i] - next);
                high[i] = next;
            }
    for (int i = 0; i < RUN; i++) sums[i] = residue(reduced(high[i] - above, p) + low[i], p);
}

/* A block of `left` stays in the nearest cache, while the sums stream past it. */
WIDEST static void products(int64_t *sums, const int64_t *left, const int64_t *right, size_t terms,
                            size_t parts, size_t count, size_t size, const int64_t *primes) {
    _Alignas(64) double block[BLOCK / RUN][MOST_TERMS][RUN];
    int64_t repeated[MOST_TERMS];
    size_t whole = parts * PRIMES * DEGREE, stride = count * PRIMES * size;
    int gap_bits = __builtin_ctzl(DEGREE / size);
    for (size_t at = 0; at < whole; at += BLOCK) {
        size_t row = at / DEGREE % PRIMES;
        Prime p = prime(primes[row]);
        for (size_t term = 0; term < terms; term++)
            for (int run = 0; run < BLOCK / RUN; run++)
                for (int i = 0; i < RUN; i++)
                    block[run][term][i] = real(left[term * whole + at + run * RUN + i]);
        for (size_t j = 0; j < count; j++)
            for (int run = 0; run < BLOCK / RUN; run++) {
                size_t place = at % DEGREE + run * RUN;
                const int64_t *factors = right + (j * PRIMES + row) * size + (place >> gap_bits);
                int64_t *target = sums + j * whole + at + run * RUN;
                for (int i = 0; i < RUN; i += 8) __builtin_prefetch(target + whole + i, 1);
                if (size == DEGREE) {
                    run_of_sums(target, block[run], factors, terms, stride, 0, p);
                    continue;
                }
                if (run == 0 || place >> gap_bits << gap_bits == place)
                    for (size_t term = 0; term < terms; term++) repeated[term] = factors[term * stride];
                run_of_sums(target, block[run], repeated, terms, 1, 1, p);
            }
    }
}

/* ---- Between fractions of 128 bits and residues ---- */

INLINE Wide wide(const uint64_t *words) { return (Wide)words[1] << 64 | words[0]; }

/* floor(q f) is minus the fraction that it drops, modulo q. `weights` has that for its digits. */
WIDEST static void residues_of(int64_t *restrict residues, const uint64_t *fractions, size_t count,
                               size_t size, const int64_t *primes, const uint64_t *modulus,
                               const double *weights) {
    const uint64_t mask = ((uint64_t)1 << PRIME_BITS) - 1;
    double digits[3][256];
    for (size_t row = 0; row < count; row++)
        for (size_t start = 0; start < size; start += 256) {
            size_t length = at_most(256, size - start);
            for (size_t i = 0; i < length; i++) {
                Wide dropped = wide(fractions + 2 * (row * size + start + i)) * wide(modulus);
                for (int j = 0; j < 3; j++) digits[j][i] = (int64_t)(dropped >> PRIME_BITS * j & mask);
            }
            for (int k = 0; k < PRIMES; k++) {
                Prime p = prime(primes[k]);
                int64_t *target = residues + (row * PRIMES + k) * size + start;
                for (size_t i = 0; i < length; i++) {
                    double sum = 0;
                    for (int j = 0; j < 3; j++) sum += times(digits[j][i], weights[3 * k + j], p);
                    target[i] = residue(sum, p);
                }
            }
        }
}

/* `weights` are fractions of 192 bits. */
WIDEST static void fractions_of(uint64_t *restrict fractions, const int64_t *residues, size_t count,
                                size_t size, const int64_t *primes, const uint64_t *weights) {
    for (size_t row = 0; row < count; row++, residues += PRIMES * size)
        for (size_t i = 0; i < size; i++, fractions += 2) {
            Wide below = 0, sum = 0;
            for (int k = 0; k < PRIMES; k++) {
                uint64_t x = residues[k * size + i] + primes[k];
                below += (Wide)x * weights[3 * k];
                sum += x * wide(weights + 3 * k + 1);
            }
            sum += below >> 64;
            fractions[0] = sum, fractions[1] = sum >> 64;
        }
}

/* ---- Python ---- */

#define WORDS(index) ((size_t)arrays[index].len / 8)
#define DATA(index) (arrays[index].buf)

/* Runs `loop` if the arrays are aligned and `fits`, and releases them. The first holds the primes. */
#define FINISH(fits, loop)                                                                         \
    size_t total = sizeof arrays / sizeof *arrays;                                                 \
    int usable = WORDS(0) == PRIMES && (fits);                                                     \
    for (size_t i = 0; i < total; i++) usable &= is_aligned(&arrays[i]);                           \
    if (usable) loop;                                                                              \
    for (size_t i = 0; i < total; i++) PyBuffer_Release(&arrays[i]);                               \
    if (!usable) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");        \
    Py_RETURN_NONE

static int divides(size_t part, size_t whole) { return part && part <= whole && whole % part == 0; }

static PyObject *transform(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    unsigned size;
    int back;
    if (!PyArg_ParseTuple(args, "y*y*w*Ip", arrays, arrays + 1, arrays + 2, &size, &back)) return NULL;
    FINISH(WORDS(1) == PRIMES * DEGREE && divides(size, DEGREE) && divides(size, WORDS(2)),
           transforms(DATA(2), WORDS(2) / size, size, DATA(0), DATA(1), back));
}

static PyObject *add_products(PyObject *module, PyObject *args) {
    Py_buffer arrays[4];
    unsigned terms, size;
    if (!PyArg_ParseTuple(args, "y*y*y*w*II", arrays, arrays + 1, arrays + 2, arrays + 3, &terms, &size))
        return NULL;
    int known = terms && terms <= MOST_TERMS && (size == DEGREE || divides(size, DEGREE / RUN));
    size_t parts = known ? WORDS(1) / terms / PRIMES / DEGREE : 0;
    size_t count = known ? WORDS(2) / terms / PRIMES / size : 0;
    FINISH(known && WORDS(3) == count * parts * PRIMES * DEGREE,
           products(DATA(3), DATA(1), DATA(2), terms, parts, count, size, DATA(0)));
}

static PyObject *to_residues(PyObject *module, PyObject *args) {
    Py_buffer arrays[5];
    unsigned size;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*I", arrays, arrays + 1, arrays + 2, arrays + 3, arrays + 4,
                          &size))
        return NULL;
    size_t count = size ? WORDS(3) / 2 / size : 0;
    FINISH(WORDS(1) == 2 && WORDS(2) == 3 * PRIMES && WORDS(4) == count * PRIMES * size,
           residues_of(DATA(4), DATA(3), count, size, DATA(0), DATA(1), DATA(2)));
}

static PyObject *to_fractions(PyObject *module, PyObject *args) {
    Py_buffer arrays[4];
    unsigned size;
    if (!PyArg_ParseTuple(args, "y*y*y*w*I", arrays, arrays + 1, arrays + 2, arrays + 3, &size))
        return NULL;
    size_t count = size ? WORDS(3) / 2 / size : 0;
    FINISH(WORDS(1) == 3 * PRIMES && WORDS(2) == count * PRIMES * size,
           fractions_of(DATA(3), DATA(2), count, size, DATA(0), DATA(1)));
}

static PyMethodDef functions[] = {
    {"transform", transform, METH_VARARGS},
    {"add_products", add_products, METH_VARARGS},
    {"to_residues", to_residues, METH_VARARGS},
    {"to_fractions", to_fractions, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_lattice", NULL, 0, functions};

PyMODINIT_FUNC PyInit__lattice(void) { return PyModuleDef_Init(&definition); }
