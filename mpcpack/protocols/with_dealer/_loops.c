/* The inner loops of the native engine. loops.py defines each one, and is used if this is not built.
 * A plane is one word that holds a bit of each of 64 values. */

#include "../../compat/fast/_vectors.h"

typedef uint64_t Word;
enum { DIGITS = 16, STEPS = 15, TABLE_WORDS = STEPS * DIGITS + 1 };
enum { WAVE_BITS = 30, ANGLE_BITS = 12, ANGLES = 1 << ANGLE_BITS, BATCH = 64 };
enum { TAU = 6588397, TRIPLE_ROWS = 7 };
static const int ABOVE[] = {0, 1, 2, 1, 2, 3, 3};

/* ---- Comparison ---- */

INLINE void swap_bits(Word *rows, int width, Word mask) {
    for (int block = 0; block < 64; block += 2 * width)
        for (int i = block; i < block + width; i++) {
            Word differ = ((rows[i] >> width) ^ rows[i + width]) & mask;
            rows[i + width] ^= differ;
            rows[i] ^= differ << width;
        }
}

/* The planes of each digit's four bits, for up to 64 values less `bound`. Returns the top bits. */
INLINE Word split(const Word *values, size_t count, Word bound, Word bits[4][DIGITS]) {
    Word rows[64], turned[64];
    if (count >= 64) for (int i = 0; i < 64; i++) rows[i] = values[i] - bound;
    else for (size_t i = 0; i < 64; i++) rows[i] = i < count ? values[i] - bound : 0;
    /* The two halves of a transposition, each between words that are at least a vector apart. */
    swap_bits(rows, 32, 0x00000000ffffffff);
    swap_bits(rows, 16, 0x0000ffff0000ffff);
    swap_bits(rows, 8, 0x00ff00ff00ff00ff);
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) turned[8 * j + i] = rows[8 * i + j];
    static const Word masks[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f};
#pragma GCC unroll 3
    for (int level = 0; level < 3; level++)
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++) {
            int width = 1 << level;
            if (j & width) continue;
            for (int i = 8 * j; i < 8 * j + 8; i++) {
                Word differ = ((turned[i] >> width) ^ turned[i + 8 * width]) & masks[level];
                turned[i + 8 * width] ^= differ;
                turned[i] ^= differ << width;
            }
        }
#pragma GCC unroll 64
    for (int place = 0; place < 64; place++) { /* the digits are those of the value times two */
        int digit = place / 4, plane = place - 1;
        bits[place % 4][digit % 4 * 4 + digit / 4] = place ? turned[plane % 8 * 8 + plane / 8] : 0;
    }
    return turned[63];
}

WIDEST static void tables_of(const Word *masks, size_t count, Word *restrict tables) {
    for (size_t start = 0; start < count; start += 64, tables += TABLE_WORDS) {
        Word bits[4][DIGITS];
        tables[TABLE_WORDS - 1] ^= split(masks + start, count - start, 0, bits);
#pragma GCC unroll 15
        for (int step = 0; step < STEPS; step++)
            for (int d = 0; d < DIGITS; d++) {
                Word above = 0;
                for (int b = 0; b < 4; b++)
                    above = step >> b & 1 ? bits[b][d] & above : bits[b][d] | above;
                tables[step * DIGITS + d] ^= above;
            }
    }
}

INLINE Word choose(Word bit, Word if_clear, Word if_set) { return (if_clear & ~bit) | (if_set & bit); }

INLINE Word look_up(const Word *entries, Word bits[4][DIGITS], int d) {
    Word left[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) left[i] = choose(bits[0][d], entries[2 * i], entries[2 * i + 1]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) left[i] = choose(bits[1][d], left[2 * i], left[2 * i + 1]);
    return choose(bits[3][d], choose(bits[2][d], left[0], left[1]),
                  choose(bits[2][d], left[2], left[3]));
}

WIDEST static void read_digits(const Word *opened, size_t count, const Word *bounds, size_t rows,
                               const Word *tables, Word *restrict digits, Word *restrict signs,
                               Word one) {
    for (size_t start = 0; start < count; start += 64, tables += TABLE_WORDS)
        for (size_t row = 0; row < rows; row++, digits += 2 * DIGITS) {
            Word bits[4][DIGITS], top = split(opened + start, count - start, bounds[row], bits);
            *signs++ = tables[TABLE_WORDS - 1] ^ (top & one);
            for (int d = 0; d < DIGITS; d++) {
                Word below[STEPS + 2];
                below[0] = one, below[STEPS + 1] = 0;
#pragma GCC unroll 15
                for (int step = 0; step < STEPS; step++) below[step + 1] = tables[step * DIGITS + d];
                digits[d] = look_up(below + 1, bits, d);
                digits[DIGITS + d] = digits[d] ^ look_up(below, bits, d);
            }
        }
}

INLINE size_t product_count(int inputs) { return inputs == 7 ? 22 : 15; }

INLINE void multiply_masks(const Word *masks, Word *restrict products, size_t groups, int inputs,
                           int gates) {
    for (; groups--; masks += inputs * gates, products += product_count(inputs) * gates)
        for (int gate = 0; gate < gates; gate++) {
            Word subsets[8] = {~(Word)0};
            int next = 0;
#pragma GCC unroll 7
            for (int row = 0; row < inputs; row++)
#pragma GCC unroll 8
                for (int i = 0; i < 1 << ABOVE[row]; i++) {
                    Word own = masks[row * gates + gate] & subsets[i];
                    if (row < 3) subsets[(1 << row) + i] = own;
                    if (i) products[next++ * gates + gate] ^= own;
                }
        }
}

WIDEST static void mask_products(const Word *masks, Word *products, size_t groups, int inputs) {
    if (inputs == 7) multiply_masks(masks, products, groups, 7, 4);
    else multiply_masks(masks, products, groups, 6, 1);
}

INLINE void evaluate_gates(const Word *opened, const Word *masks, const Word *products,
                           Word *restrict joined, size_t groups, Word one, int inputs, int gates) {
    for (; groups--; opened += inputs * gates, masks += inputs * gates,
                     products += product_count(inputs) * gates, joined += 2 * gates)
        for (int gate = 0; gate < gates; gate++) {
            Word subsets[8] = {one}, results[2] = {0};
            int next = 0;
#pragma GCC unroll 7
            for (int row = 0; row < inputs; row++) {
                Word terms[8];
#pragma GCC unroll 8
                for (int i = 0; i < 1 << ABOVE[row]; i++) {
                    Word own = i ? products[next++ * gates + gate] : masks[row * gates + gate];
                    if (row < 3) subsets[(1 << row) + i] = own;
                    terms[i] = own ^ (opened[row * gates + gate] & subsets[i]);
                }
                if (row < 3) continue;
#pragma GCC unroll 3
                for (int level = ABOVE[row] - 1; level >= 0; level--)
#pragma GCC unroll 4
                    for (int i = 0; i < 1 << level; i++)
                        terms[i] = (opened[level * gates + gate] & terms[i]) ^ terms[i + (1 << level)];
                results[row == 6] ^= terms[0];
            }
            joined[gate] = results[0], joined[gates + gate] = results[1];
        }
}

WIDEST static void gates_of(const Word *opened, const Word *masks, const Word *products,
                            Word *joined, size_t groups, Word one, int inputs) {
    if (inputs == 7) evaluate_gates(opened, masks, products, joined, groups, one, 7, 4);
    else evaluate_gates(opened, masks, products, joined, groups, one, 6, 1);
}

/* All ones for each of 64 values whose bit is set. */
INLINE void spread(Word plane, Word *restrict bits) {
    for (Word i = 0; i < 64; i++) bits[i] = -(plane >> i & 1);
}

/* `shares` is [1 + factors, bounds, count]. */
WIDEST static void flips_of(const Word *flips, const Word *masks, Word *restrict shares,
                            size_t factors, size_t bounds, size_t count) {
    for (size_t row = 0; row < bounds; row++)
        for (size_t start = 0; start < count; start += 64) {
            Word set[64], *restrict own = shares + row * count + start;
            size_t size = at_most(64, count - start);
            spread(flips[start / 64 * bounds + row], set);
            for (size_t i = 0; i < size; i++) own[i] = -set[i] - own[i];
            for (size_t f = 0; f < factors; f++) {
                own += bounds * count;
                for (size_t i = 0; i < size; i++) own[i] = (set[i] & masks[f * count + start + i]) - own[i];
            }
        }
}

/* The rows of `dealt` have `count` values, and the others are `length` apart. */
WIDEST static void unflipped(const Word *flipped, const Word *dealt, const Word *opened,
                             const Word *shares, Word *restrict bits, Word *restrict products,
                             size_t factors, size_t bounds, size_t count, size_t length, Word one) {
    for (size_t row = 0; row < bounds; row++)
        for (size_t start = 0; start < count; start += 64) {
            const Word *flip = dealt + row * count + start;
            size_t size = at_most(64, count - start), place = row * length + start;
            Word set[64];
            spread(flipped[start / 64 * bounds + row], set);
            for (size_t i = 0; i < size; i++) bits[place + i] = choose(set[i], flip[i], one - flip[i]);
            for (size_t f = 0; f < factors; f++)
                for (size_t i = 0, own = f * length + start; i < size; i++) {
                    Word part = opened[own + i] * flip[i] - flip[(f + 1) * bounds * count + i];
                    products[f * bounds * length + place + i] = choose(set[i], part, shares[own + i] - part);
                }
        }
}

/* ---- Series ---- */

INLINE int64_t rounded(int64_t product) { return (product + (1 << (WAVE_BITS - 1))) >> WAVE_BITS; }

/* Without `weights`, shares = harmonics - shares. With them, out += the series. */
WIDEST static void harmonics(const Word *angles, size_t count, const int64_t *tables, size_t terms,
                             const int64_t *weights, Word *restrict shares, Word *restrict out) {
    for (size_t start = 0; start < count; start += BATCH) {
        size_t size = at_most(BATCH, count - start);
        int64_t by_cos[BATCH], by_sin[BATCH], cos[BATCH], sin[BATCH];
        for (size_t i = 0; i < size; i++) {
            const int64_t *coarse = tables + (angles[start + i] >> (64 - ANGLE_BITS));
            const int64_t *fine =
                tables + 2 * ANGLES + (angles[start + i] >> (64 - 2 * ANGLE_BITS)) % ANGLES;
            int64_t x = rounded(coarse[0] * fine[0] - coarse[ANGLES] * fine[ANGLES]);
            int64_t y = rounded(coarse[ANGLES] * fine[0] + coarse[0] * fine[ANGLES]);
            int64_t rest = ((angles[start + i] >> 8 & 0xffffffff) * TAU + (1LL << 45)) >> 46;
            cos[i] = by_cos[i] = x + rounded(-y * rest);
            sin[i] = by_sin[i] = y + rounded(x * rest);
        }
        for (size_t term = 0; term < terms; term++) {
            Word *restrict cosines = shares + 2 * term * count + start;
            Word *restrict sines = cosines + count;
            if (weights) {
                int64_t a = weights[2 * term], b = weights[2 * term + 1];
                for (size_t i = 0; i < size; i++)
                    out[start + i] += (Word)rounded(a * cos[i] + b * sin[i]) * cosines[i] +
                                      (Word)rounded(a * sin[i] - b * cos[i]) * sines[i];
            } else {
                for (size_t i = 0; i < size; i++)
                    cosines[i] = (Word)cos[i] - cosines[i], sines[i] = (Word)sin[i] - sines[i];
            }
            for (size_t i = 0; i < size; i++) {
                int64_t next = rounded(cos[i] * by_cos[i] - sin[i] * by_sin[i]);
                sin[i] = rounded(sin[i] * by_cos[i] + cos[i] * by_sin[i]);
                cos[i] = next;
            }
        }
    }
}

/* ---- Wide products ---- */

/* Rows of lanes of `size` bytes. Each row starts at a word. */
typedef struct { void *start; size_t length; int size; } Rows;

static size_t row_words(size_t count, int size) { return (count * size + 7) / 8; }

INLINE Word get(Rows rows, int row, size_t i) {
    i += row * rows.length;
    if (rows.size == 2) return ((uint16_t *)rows.start)[i];
    return rows.size == 4 ? ((uint32_t *)rows.start)[i] : ((Word *)rows.start)[i];
}

INLINE void subtract_from(Word value, Rows rows, int row, size_t i) {
    value -= get(rows, row, i), i += row * rows.length;
    if (rows.size == 2) ((uint16_t *)rows.start)[i] = value;
    else if (rows.size == 4) ((uint32_t *)rows.start)[i] = value;
    else ((Word *)rows.start)[i] = value;
}

INLINE Word sign_of(Word value) { return (Word)((int64_t)value >> 63); }

INLINE void deal_lanes(const Word *a, const Word *b, Word *low, Rows rows, size_t count) {
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++) {
        Word x = a[i], y = b[i], t = sign_of(x), u = sign_of(y), both = x * y;
        Word high = high_product(x, y) - (t & y) - (u & x) - (both < low[i]);
        Word values[TRIPLE_ROWS] = {t, u, high, -t, -u, t & y, u & x};
        low[i] = both - low[i];
#pragma GCC unroll 7
        for (int row = 0; row < TRIPLE_ROWS; row++) subtract_from(values[row], rows, row, i);
    }
}

/* In a square, e is d and a is b. */
INLINE void use_lanes(Word *e, const Word *d, Word *a, const Word *b, const Word *dealt, Rows rows,
                      size_t count, int shift, Word first) {
    const Word limit = (Word)1 << 62;
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++) {
        Word left = e[i], right = d[i], x = a[i], y = b[i] + (right & first);
        Word x_wraps = sign_of(left + limit), y_wraps = sign_of(right + limit);
        Word left_high = -(Word)(left >= limit), right_high = -(Word)(right >= limit);
        Word x_high = get(rows, 0, i) + (x_wraps & get(rows, 3, i));
        Word y_high = get(rows, 1, i) + (y_wraps & get(rows, 4, i)) + (right_high & first) + (y < b[i]);
        Word one = left * y, two = one + x * right, low = two + dealt[i];
        Word high = high_product(left, y) + left * y_high - (left_high & y) +
                    high_product(x, right) + x_high * right - (right_high & x) + get(rows, 2, i) +
                    (x_wraps & get(rows, 5, i)) + (y_wraps & get(rows, 6, i)) + (two < one) + (low < two);
        e[i] = low << (64 - shift), a[i] = high << (64 - shift) | low >> shift;
    }
}

#define ROWS(size) ((Rows){words, row_words(count, size) * 8 / size, size})

WIDEST static void deal_triples(const Word *a, const Word *b, Word *low, void *words, size_t count,
                                int size) {
    if (size == 2) deal_lanes(a, b, low, ROWS(2), count);
    else if (size == 4) deal_lanes(a, b, low, ROWS(4), count);
    else deal_lanes(a, b, low, ROWS(8), count);
}

WIDEST static void use_triples(Word *e, const Word *d, Word *a, const Word *b, const Word *low,
                               void *words, size_t count, int size, int shift, Word first) {
    if (size == 2) use_lanes(e, d, a, b, low, ROWS(2), count, shift, first);
    else if (size == 4) use_lanes(e, d, a, b, low, ROWS(4), count, shift, first);
    else use_lanes(e, d, a, b, low, ROWS(8), count, shift, first);
}

/* ---- Python ---- */

#define WORDS(index) ((size_t)arrays[index].len / 8)
#define DATA(index) (arrays[index].buf)

/* Runs `loop` if the arrays are aligned and `fits`, and releases them. */
#define FINISH(fits, loop)                                                                         \
    size_t total = sizeof arrays / sizeof *arrays;                                                 \
    int usable = (fits);                                                                           \
    for (size_t i = 0; i < total; i++) usable &= is_aligned(&arrays[i]);                           \
    if (usable) loop;                                                                              \
    for (size_t i = 0; i < total; i++) PyBuffer_Release(&arrays[i]);                               \
    if (!usable) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");        \
    Py_RETURN_NONE

static size_t planes(size_t count) { return (count + 63) / 64; }

static size_t gate_groups(size_t words, int inputs, int gates) {
    int known = (inputs == 7 && gates == 4) || (inputs == 6 && gates == 1);
    return known ? words / (size_t)(inputs * gates) : 0;
}

static PyObject *add_tables(PyObject *module, PyObject *args) {
    Py_buffer arrays[2];
    if (!PyArg_ParseTuple(args, "y*w*", arrays, arrays + 1)) return NULL;
    FINISH(WORDS(1) == planes(WORDS(0)) * TABLE_WORDS, tables_of(DATA(0), WORDS(0), DATA(1)));
}

static PyObject *read_tables(PyObject *module, PyObject *args) {
    Py_buffer arrays[5];
    int first;
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*p", arrays, arrays + 1, arrays + 2, arrays + 3,
                          arrays + 4, &first))
        return NULL;
    size_t words = planes(WORDS(0));
    FINISH(WORDS(2) == words * TABLE_WORDS && WORDS(4) == words * WORDS(1) &&
               WORDS(3) == 2 * DIGITS * WORDS(4),
           read_digits(DATA(0), WORDS(0), DATA(1), WORDS(1), DATA(2), DATA(3), DATA(4), -(Word)first));
}

static PyObject *add_mask_products(PyObject *module, PyObject *args) {
    Py_buffer arrays[2];
    int inputs, gates;
    if (!PyArg_ParseTuple(args, "y*w*ii", arrays, arrays + 1, &inputs, &gates)) return NULL;
    size_t groups = gate_groups(WORDS(0), inputs, gates);
    FINISH(WORDS(1) == groups * product_count(inputs) * gates,
           mask_products(DATA(0), DATA(1), groups, inputs));
}

static PyObject *run_gates(PyObject *module, PyObject *args) {
    Py_buffer arrays[4];
    int inputs, gates, first;
    if (!PyArg_ParseTuple(args, "y*y*y*w*iip", arrays, arrays + 1, arrays + 2, arrays + 3, &inputs,
                          &gates, &first))
        return NULL;
    size_t groups = gate_groups(WORDS(0), inputs, gates);
    FINISH(WORDS(1) == WORDS(0) && WORDS(2) == groups * product_count(inputs) * gates &&
               WORDS(3) == groups * 2 * gates,
           gates_of(DATA(0), DATA(1), DATA(2), DATA(3), groups, -(Word)first, inputs));
}

static PyObject *add_flips(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    Py_ssize_t bounds;
    if (!PyArg_ParseTuple(args, "y*y*w*n", arrays, arrays + 1, arrays + 2, &bounds)) return NULL;
    size_t row = bounds > 0 ? WORDS(2) / bounds : 0, count = row > WORDS(1) ? row - WORDS(1) : 0;
    FINISH(count && WORDS(1) % count == 0 && WORDS(0) == planes(count) * bounds,
           flips_of(DATA(0), DATA(1), DATA(2), WORDS(1) / count, bounds, count));
}

static PyObject *unflip(PyObject *module, PyObject *args) {
    Py_buffer arrays[6];
    Py_ssize_t bounds, start;
    int first;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*w*nnp", arrays, arrays + 1, arrays + 2, arrays + 3,
                          arrays + 4, arrays + 5, &bounds, &start, &first))
        return NULL;
    size_t length = bounds > 0 ? WORDS(4) / bounds : 0, factors = length ? WORDS(2) / length : 0;
    size_t count = length ? WORDS(1) / bounds / (1 + factors) : 0;
#define FROM_START(index) ((Word *)DATA(index) + start)
    FINISH(start >= 0 && start + count <= length && WORDS(0) == planes(count) * bounds &&
               WORDS(3) == WORDS(2) && WORDS(5) == factors * WORDS(4),
           unflipped(DATA(0), DATA(1), FROM_START(2), FROM_START(3), FROM_START(4), FROM_START(5),
                     factors, bounds, count, length, first));
}

static PyObject *add_harmonics(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", arrays, arrays + 1, arrays + 2)) return NULL;
    size_t terms = WORDS(0) ? WORDS(2) / WORDS(0) / 2 : 0;
    FINISH(WORDS(1) == 4 * ANGLES && WORDS(2) == 2 * terms * WORDS(0),
           harmonics(DATA(0), WORDS(0), DATA(1), terms, NULL, DATA(2), NULL));
}

static PyObject *add_waves(PyObject *module, PyObject *args) {
    Py_buffer arrays[5];
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*", arrays, arrays + 1, arrays + 2, arrays + 3, arrays + 4))
        return NULL;
    size_t terms = WORDS(2) / 2;
    FINISH(WORDS(1) == 4 * ANGLES && WORDS(3) == 2 * terms * WORDS(0) && WORDS(4) == WORDS(0),
           harmonics(DATA(0), WORDS(0), DATA(1), terms, DATA(2), DATA(3), DATA(4)));
}

/* The arrays before the last have one length, and the last has rows of as many lanes. */
static int are_triples(const Py_buffer *arrays, int last, int size) {
    int fit = size == 2 || size == 4 || size == 8;
    for (int i = 1; i < last; i++) fit &= WORDS(i) == WORDS(0);
    return fit && WORDS(last) == TRIPLE_ROWS * row_words(WORDS(0), size);
}

static PyObject *add_wide_triples(PyObject *module, PyObject *args) {
    Py_buffer arrays[4];
    int size;
    if (!PyArg_ParseTuple(args, "y*y*w*w*i", arrays, arrays + 1, arrays + 2, arrays + 3, &size))
        return NULL;
    FINISH(are_triples(arrays, 3, size),
           deal_triples(DATA(0), DATA(1), DATA(2), DATA(3), WORDS(0), size));
}

static PyObject *use_wide_triples(PyObject *module, PyObject *args) {
    Py_buffer arrays[6];
    int size, shift, first;
    if (!PyArg_ParseTuple(args, "w*y*w*y*y*y*iip", arrays, arrays + 1, arrays + 2, arrays + 3,
                          arrays + 4, arrays + 5, &size, &shift, &first))
        return NULL;
    FINISH(are_triples(arrays, 5, size) && shift > 0 && shift < 64,
           use_triples(DATA(0), DATA(1), DATA(2), DATA(3), DATA(4), DATA(5), WORDS(0), size, shift,
                       -(Word)first));
}

static PyMethodDef functions[] = {
    {"add_wide_triples", add_wide_triples, METH_VARARGS},
    {"use_wide_triples", use_wide_triples, METH_VARARGS},
    {"add_tables", add_tables, METH_VARARGS},
    {"read_tables", read_tables, METH_VARARGS},
    {"add_mask_products", add_mask_products, METH_VARARGS},
    {"run_gates", run_gates, METH_VARARGS},
    {"add_flips", add_flips, METH_VARARGS},
    {"unflip", unflip, METH_VARARGS},
    {"add_harmonics", add_harmonics, METH_VARARGS},
    {"add_waves", add_waves, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, 0, functions};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
