/* The inner loops of oblivious transfer. loops.py defines each one, and is used if this is not
 * built. AES is a function that Python passes in. */

#include "../../compat/fast/_vectors.h"

typedef uint64_t Word;
enum { DEPTH = 9, TABLE = 1 << 16, WEIGHT = 10, TREES = 16, CHUNK = TREES << DEPTH, PLANES = 7 };
enum { LANES = 8, TILE = 768, NODE_WORDS = 2 * TREES };
enum { AHEAD = 2 * LANES }; /* a message has more rows than the processor follows by itself */
typedef Word Lanes __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef int64_t SignedLanes __attribute__((vector_size(8 * LANES)));
typedef Word Block __attribute__((vector_size(16), aligned(8), may_alias));
#pragma GCC diagnostic ignored "-Wpsabi" /* functions that take vectors are all inlined */

/* ---- AES on a tile of blocks that stays in the first cache ---- */

typedef struct {
    _Alignas(64) Word plain[2 * TILE];
    _Alignas(64) Word encrypted[2 * TILE + 2];
    PyObject *encrypt;
} Tile;

static int encrypt_tile(Tile *tile, size_t blocks) {
    PyObject *from = PyMemoryView_FromMemory((char *)tile->plain, 16 * blocks, PyBUF_READ);
    PyObject *to = PyMemoryView_FromMemory((char *)tile->encrypted, 16 * blocks + 16, PyBUF_WRITE);
    PyObject *done = from && to ? PyObject_CallFunctionObjArgs(tile->encrypt, from, to, NULL) : NULL;
    int worked = done != NULL;
    Py_XDECREF(from);
    Py_XDECREF(to);
    Py_XDECREF(done);
    return worked;
}

WIDEST static int hash_all(Tile *tile, const Word *delta, const Word *offered,
                           const Word *chosen, size_t count, Word *restrict pads) {
    for (size_t start = 0; start < count; start += TILE / 3) {
        size_t size = at_most(TILE / 3, count - start);
        const Word offset[2] = {delta[0], delta[1]};
        memcpy(tile->plain, offered + 2 * start, 16 * size);
        memcpy(tile->plain + 4 * size, chosen + 2 * start, 16 * size);
#pragma GCC ivdep
        for (size_t i = 0; i < 2 * size; i += 2) {
            tile->plain[2 * size + i] = tile->plain[i] ^ offset[0];
            tile->plain[2 * size + i + 1] = tile->plain[i + 1] ^ offset[1];
        }
        if (!encrypt_tile(tile, 3 * size)) return 0;
        for (size_t pad = 0; pad < 3; pad++) {
            const Word *x = tile->plain + 2 * size * pad, *y = tile->encrypted + 2 * size * pad;
            Word *low = pads + 2 * pad * count + start, *high = low + count;
#pragma GCC ivdep
            for (size_t i = 0; i < size; i++) {
                low[i] = x[2 * i] ^ y[2 * i];
                high[i] = x[2 * i + 1] ^ y[2 * i + 1];
            }
        }
        for (size_t i = 0; i < size; i++) pads[6 * count + start + i] = tile->plain[4 * size + 2 * i] & 1;
    }
    return 1;
}

/* ---- Ferret ---- */

/* Grows the trees in place from their first two nodes. With `holes` it reads the sums, and without
 * it writes them. */
WIDEST static int grow(Tile *tile, const Word *holes, Word *sums, Word *restrict nodes) {
    for (size_t level = 1; level < DEPTH; level++) {
        size_t words = (size_t)NODE_WORDS << level;
        Word left_sum[NODE_WORDS] = {0};
        for (size_t start = 0; start < words; start += 2 * TILE) {
            size_t size = at_most(2 * TILE, words - start);
            Word *left = nodes + start, *right = left + words;
            for (size_t i = 0; i < size; i += 2) {
                tile->plain[i] = left[i + 1];
                tile->plain[i + 1] = left[i] ^ left[i + 1];
            }
            if (!encrypt_tile(tile, size / 2)) return 0;
            for (size_t node = 0; node < size; node += NODE_WORDS)
#pragma GCC ivdep
                for (size_t i = 0; i < NODE_WORDS; i++) {
                    Word hash = tile->plain[node + i] ^ tile->encrypted[node + i];
                    right[node + i] = left[node + i] ^ hash;
                    left[node + i] = hash;
                    left_sum[i] ^= hash;
                }
        }
        Word *sum = sums + level * NODE_WORDS;
        if (!holes) memcpy(sum, left_sum, sizeof left_sum);
        else for (size_t i = 0; i < NODE_WORDS; i++) {
            Word *parent = nodes + holes[i / 2] % ((size_t)1 << level) * NODE_WORDS + i;
            parent[0] ^= left_sum[i] ^ sum[i];
            parent[words] ^= left_sum[i] ^ sum[i];
        }
    }
    const Lanes even = ~(Lanes){1, 0, 1, 0, 1, 0, 1, 0};
    for (size_t i = 0; i < 2 * CHUNK; i += LANES) *(Lanes *)(nodes + i) &= even;
    if (holes)
        for (size_t tree = 0; tree < TREES; tree++)
            nodes[holes[tree] % (1 << DEPTH) * NODE_WORDS + 2 * tree] |= 1;
    return 1;
}

static int grow_from(Tile *tile, const Word *delta, const Word *holes, Word *sums, Word *nodes) {
    for (size_t i = 0; i < NODE_WORDS; i++) {
        nodes[i] = sums[i];
        nodes[NODE_WORDS + i] = sums[i] ^ (delta ? delta[i % 2] : 0);
    }
    return grow(tile, holes, sums, nodes);
}

WIDEST static int encode_all(const Block *table, const uint16_t *columns, Block *restrict blocks,
                             size_t count) {
    for (size_t i = 0; i < count; i++, columns += WEIGHT) {
        Block sum = blocks[i];
#pragma GCC unroll 10
        for (int j = 0; j < WEIGHT; j++) sum ^= table[columns[j]];
        blocks[i] = sum;
    }
    return 1;
}

/* ---- Gilboa, on a strip of values side by side ---- */

typedef struct { int64_t choice, bit, value, shift; } Term;
typedef struct { Word *words; size_t rows, count, stride; } Rows;
typedef struct { Lanes low, high; } Wide;
typedef struct { Word *next; size_t stride; Lanes word; int used; } Stream;

INLINE Lanes load(const Word *from, size_t lanes) {
    if (lanes == LANES) return *(const Lanes *)from;
    Lanes some = {0};
    for (size_t i = 0; i < LANES; i++) some[i] = from[i < lanes ? i : 0];
    return some;
}

INLINE void store(Word *to, Lanes value, size_t lanes) {
    if (lanes == LANES) *(Lanes *)to = value;
    else for (size_t i = 0; i < lanes; i++) to[i] = value[i];
}

INLINE Wide add(Wide a, Wide b) {
    Lanes low = a.low + b.low, carry = ((a.low & b.low) | ((a.low | b.low) & ~low)) >> 63;
    return (Wide){low, a.high + b.high + carry};
}

INLINE Wide subtract(Wide a, Wide b) {
    Lanes low = a.low - b.low, borrow = ((~a.low & b.low) | ((~a.low | b.low) & low)) >> 63;
    return (Wide){low, a.high - b.high - borrow};
}

INLINE Wide times_bit(Wide a, Lanes bit) { return (Wide){a.low & -bit, a.high & -bit}; }

INLINE Lanes signed_shift(Lanes x, int shift) { return (Lanes)((SignedLanes)x >> shift); }

/* Appends the `width` bits from `place` up. */
INLINE void put(Stream *stream, Lanes value, int place, int width, size_t lanes) {
    if (!width) return;
    value = value >> place & ~(Word)0 >> (64 - width);
    stream->word |= value << stream->used;
    if ((stream->used += width) < 64) return;
    store(stream->next, stream->word, lanes);
    __builtin_prefetch(stream->next + AHEAD, 1, 2);
    stream->next += stream->stride;
    stream->used -= 64;
    stream->word = value >> 1 >> (width - stream->used - 1);
}

/* Here `used` counts the bits of `word` that are left. */
INLINE Lanes get(Stream *stream, int place, int width, size_t lanes) {
    if (!width) return (Lanes){0};
    Lanes value = stream->word;
    int taken = width;
    if (stream->used < width) {
        stream->word = load(stream->next, lanes);
        __builtin_prefetch(stream->next + AHEAD, 0, 2);
        stream->next += stream->stride;
        value |= stream->word << stream->used;
        taken -= stream->used;
        stream->used += 64;
    }
    stream->word = stream->word >> 1 >> (taken - 1);
    stream->used -= width;
    return (value & ~(Word)0 >> (64 - width)) << place;
}

typedef struct {
    const Term *terms;
    size_t term_count, plane_stride;
    int low_bits, high_bits;
    Rows pads, choices, values, message, kept, sums;
} Products;

#define AT(rows, row) ((rows).words + (row) * (rows).stride + start)

INLINE void offer_strip(const Products *work, size_t start, size_t lanes) {
    Stream sent = {AT(work->message, 0), work->message.stride}, kept = {AT(work->kept, 0), work->kept.stride};
    Wide chosen = {0}, flipped = {0}, offered = {0};
    for (size_t row = 0; row < work->term_count; row++) {
        Term term = work->terms[row];
        int up = term.shift;
        Lanes number = load(AT(work->values, term.value), lanes);
        Word mask = up < 64 ? ~(Word)0 << up : 0;
        Wide value = {number << (up & 63) & mask, signed_shift(number, up ? 64 - up : 63)};
        const Word *pads = AT(work->pads, row);
#define PLANE(index) load(pads + (index) * work->plane_stride, lanes)
        Wide zero = {PLANE(0) & mask, PLANE(1)}, one = {PLANE(2) & mask, PLANE(3)};
        Wide own = {PLANE(4) & mask, PLANE(5)};
        Lanes flip = (load(AT(work->choices, term.choice), lanes) >> term.bit & 1) ^ PLANE(6);
        Wide masked = subtract(add(value, zero), one), both = add(zero, one);
        put(&sent, flip, 0, 1, lanes);
        put(&sent, masked.low, up, work->low_bits - up, lanes);
        put(&sent, masked.high, 0, work->high_bits, lanes);
        put(&kept, flip, 0, 1, lanes);
        put(&kept, both.low, up, work->low_bits - up, lanes);
        put(&kept, both.high, 0, work->high_bits, lanes);
        chosen = add(chosen, own);
        flipped = add(flipped, times_bit(own, flip));
        offered = subtract(offered, zero);
    }
    if (sent.used) store(sent.next, sent.word, lanes), store(kept.next, kept.word, lanes);
    chosen = subtract(chosen, add(flipped, flipped));
    store(AT(work->sums, 0), chosen.low, lanes);
    store(AT(work->sums, 1), chosen.high, lanes);
    store(AT(work->sums, 2), offered.low, lanes);
    store(AT(work->sums, 3), offered.high, lanes);
}

INLINE Wide get_number(const Products *work, Stream *stream, int up, size_t lanes) {
    Lanes low = get(stream, up, work->low_bits - up, lanes);
    return (Wide){low, get(stream, 0, work->high_bits, lanes)};
}

INLINE void collect_strip(const Products *work, size_t start, size_t lanes) {
    Stream got = {AT(work->message, 0), work->message.stride}, kept = {AT(work->kept, 0), work->kept.stride};
    Wide chosen = {load(AT(work->sums, 0), lanes), load(AT(work->sums, 1), lanes)};
    Wide offered = {load(AT(work->sums, 2), lanes), load(AT(work->sums, 3), lanes)};
    for (size_t row = 0; row < work->term_count; row++) {
        Term term = work->terms[row];
        int up = term.shift;
        Lanes choice = load(AT(work->choices, term.choice), lanes) >> term.bit & 1;
        Lanes flip = get(&got, 0, 1, lanes);
        get(&kept, 0, 1, lanes);
        chosen = add(chosen, times_bit(get_number(work, &got, up, lanes), choice));
        offered = add(offered, times_bit(get_number(work, &kept, up, lanes), flip));
    }
    store(AT(work->sums, 0), chosen.low, lanes);
    store(AT(work->sums, 1), chosen.high, lanes);
    store(AT(work->sums, 2), offered.low, lanes);
    store(AT(work->sums, 3), offered.high, lanes);
}

/* `offer` overwrites its results, so its last strip may overlap the one before. */
WIDEST static int offer_all(Products work) {
    size_t count = work.sums.count;
    if (count && count < LANES) offer_strip(&work, 0, count);
    else for (size_t start = 0; start < count; start += LANES)
        offer_strip(&work, at_most(count - LANES, start), LANES);
    return 1;
}

WIDEST static int collect_all(Products work) {
    size_t start = 0, count = work.sums.count;
    for (; start + LANES <= count; start += LANES) collect_strip(&work, start, LANES);
    if (start < count) collect_strip(&work, start, count - start);
    return 1;
}

/* ---- Python ---- */

static PyObject *finish(Py_buffer *arrays, size_t count, int fits, int worked) {
    while (count--) PyBuffer_Release(arrays + count);
    if (!fits && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "The arrays do not fit together.");
    return worked ? Py_NewRef(Py_None) : NULL;
}

#define DATA(index) ((Word *)arrays[index].buf)
#define HAS(index, words) (is_aligned(arrays + (index)) && (size_t)arrays[index].len == 8 * (words))
#define FINISH(fit, run)                                                    \
    int fits = (fit);                                                       \
    return finish(arrays, sizeof arrays / sizeof *arrays, fits, fits && (run))

static PyObject *hash_blocks(PyObject *module, PyObject *args) {
    Py_buffer arrays[4];
    Tile tile;
    if (!PyArg_ParseTuple(args, "Oy*y*y*w*", &tile.encrypt, arrays, arrays + 1, arrays + 2, arrays + 3))
        return NULL;
    size_t count = arrays[1].len / 16;
    FINISH(HAS(0, 2) && HAS(1, 2 * count) && HAS(2, 2 * count) && HAS(3, PLANES * count),
           hash_all(&tile, DATA(0), DATA(1), DATA(2), count, DATA(3)));
}

static PyObject *grow_trees(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    Tile tile;
    if (!PyArg_ParseTuple(args, "Oy*w*w*", &tile.encrypt, arrays, arrays + 1, arrays + 2)) return NULL;
    FINISH(HAS(0, 2) && HAS(1, DEPTH * NODE_WORDS) && HAS(2, 2 * CHUNK),
           grow_from(&tile, DATA(0), NULL, DATA(1), DATA(2)));
}

static PyObject *regrow_trees(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    Tile tile;
    if (!PyArg_ParseTuple(args, "Oy*y*w*", &tile.encrypt, arrays, arrays + 1, arrays + 2)) return NULL;
    FINISH(HAS(0, TREES) && HAS(1, DEPTH * NODE_WORDS) && HAS(2, 2 * CHUNK),
           grow_from(&tile, NULL, DATA(0), DATA(1), DATA(2)));
}

static PyObject *encode(PyObject *module, PyObject *args) {
    Py_buffer arrays[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", arrays, arrays + 1, arrays + 2)) return NULL;
    size_t count = arrays[2].len / 32 * 2;
    FINISH(HAS(0, 2 * TABLE) && HAS(1, count * WEIGHT / 4) && HAS(2, 2 * count),
           encode_all(arrays[0].buf, arrays[1].buf, arrays[2].buf, count));
}

/* The last two axes of an array of words whose rows may lie apart. */
static int rows_of(PyObject *object, Py_buffer *array, int axes, int flags, Rows *rows) {
    if (PyObject_GetBuffer(object, array, PyBUF_STRIDES | flags)) return 0;
    if (array->ndim != axes || array->itemsize != 8 || !is_aligned(array)) return 0;
    const Py_ssize_t *shape = array->shape + axes - 2, *strides = array->strides + axes - 2;
    *rows = (Rows){array->buf, shape[0], shape[1], strides[0] / 8};
    return shape[1] < 2 || strides[1] == 8;
}

/* Checks every index and size that the strips will use. */
static int complete(Products *work, const Py_buffer *terms, int bits, int has_values) {
    if (!is_aligned(terms) || terms->len % sizeof(Term) || bits < 1 || bits > 128) return 0;
    work->terms = terms->buf, work->term_count = terms->len / sizeof(Term);
    work->low_bits = at_most(64, bits), work->high_bits = bits - work->low_bits;
    size_t length = 0, count = work->sums.count;
    for (size_t row = 0; row < work->term_count; row++) {
        Term term = work->terms[row];
        if ((Word)term.choice >= work->choices.rows || (Word)term.bit > 63 || term.shift < 0 ||
            term.shift > work->low_bits || (has_values && (Word)term.value >= work->values.rows))
            return 0;
        length += 1 + bits - term.shift;
    }
    return work->sums.rows == 4 && work->choices.count == count && work->message.count == count &&
           work->kept.count == count && work->message.rows == (length + 63) / 64 &&
           work->kept.rows == work->message.rows;
}

static PyObject *offer(PyObject *module, PyObject *args) {
    Py_buffer arrays[7] = {0};
    PyObject *pads, *choices, *values, *sent, *kept, *sums;
    Products work;
    int bits;
    if (!PyArg_ParseTuple(args, "y*iOOOOOO", arrays, &bits, &pads, &choices, &values, &sent, &kept, &sums))
        return NULL;
    FINISH(rows_of(pads, arrays + 1, 3, 0, &work.pads) && rows_of(choices, arrays + 2, 2, 0, &work.choices) &&
               rows_of(values, arrays + 3, 2, 0, &work.values) &&
               rows_of(sent, arrays + 4, 2, PyBUF_WRITABLE, &work.message) &&
               rows_of(kept, arrays + 5, 2, PyBUF_WRITABLE, &work.kept) &&
               rows_of(sums, arrays + 6, 2, PyBUF_WRITABLE, &work.sums) && complete(&work, arrays, bits, 1) &&
               arrays[1].shape[0] == PLANES && work.pads.rows == work.term_count &&
               work.pads.count == work.sums.count && work.values.count == work.sums.count,
           (work.plane_stride = arrays[1].strides[0] / 8, offer_all(work)));
}

static PyObject *collect(PyObject *module, PyObject *args) {
    Py_buffer arrays[5] = {0};
    PyObject *choices, *received, *kept, *sums;
    Products work;
    int bits;
    if (!PyArg_ParseTuple(args, "y*iOOOO", arrays, &bits, &choices, &received, &kept, &sums)) return NULL;
    FINISH(rows_of(choices, arrays + 1, 2, 0, &work.choices) &&
               rows_of(received, arrays + 2, 2, 0, &work.message) && rows_of(kept, arrays + 3, 2, 0, &work.kept) &&
               rows_of(sums, arrays + 4, 2, PyBUF_WRITABLE, &work.sums) && complete(&work, arrays, bits, 0),
           collect_all(work));
}

static PyMethodDef functions[] = {
    {"hash_blocks", hash_blocks, METH_VARARGS},
    {"grow_trees", grow_trees, METH_VARARGS},
    {"regrow_trees", regrow_trees, METH_VARARGS},
    {"encode", encode, METH_VARARGS},
    {"offer", offer, METH_VARARGS},
    {"collect", collect, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, 0, functions};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
