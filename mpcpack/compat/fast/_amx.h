/* out[m, n] += left[m, k] @ right[k, n] on Intel's matrix unit, which multiplies only bytes.
 *
 * Modulo 2^64, a b is the sum of a_i b_j 2^(8 (i + j)) over the 36 pairs of bytes with i + j < 8.
 * The unit keeps one 32-bit sum for each place i + j, and no branch or address depends on a value.
 * A wide product has 10, 12 or 16 places, and a second matrix for each operand's high words. */

typedef struct {
    char *start;
    Py_ssize_t down, across; /* in bytes */
    int size;
} Matrix;

#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__) && __GNUC__ >= 12
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AMX __attribute__((target("amx-tile,amx-int8,avx512f,avx512bw,avx512vl,avx512vbmi")))
/* GCC's tile instructions do not tell it that they read and write memory. */
#define SETTLE_MEMORY() __asm__ volatile("" ::: "memory")

/* One instruction multiplies SIDE x STEP bytes by STEP x SIDE. A slab of `left` fills half of the
 * second cache. */
enum { SIDE = 16, STEP = 64, SLAB_ROWS = 16 * SIDE, SLAB_STEPS = 8 };
_Static_assert(16LL * SLAB_STEPS * STEP * 255 * 255 <= INT32_MAX, "a place's sum must fit");

typedef uint64_t Words[SIDE][STEP];
typedef uint8_t Plane[SIDE][STEP];
typedef Plane Planes[8]; /* plane i has byte i of each word */
typedef Planes Strip[SLAB_STEPS];

AMX INLINE void split(Words words, Plane *planes, int count) {
    const uint8_t *restrict bytes = (const uint8_t *)words;
    uint8_t *restrict out = (uint8_t *)planes;
    for (size_t word = 0; word < SIDE * STEP; word++)
        for (int i = 0; i < count; i++) out[i * SIDE * STEP + word] = bytes[8 * word + i];
}

AMX static void cut_left(const uint64_t *left, size_t k, size_t rows, size_t depth, Planes planes) {
    Words words __attribute__((aligned(64)));
    if (rows < SIDE || depth < STEP) memset(words, 0, sizeof words);
    for (size_t r = 0; r < rows; r++)
        for (size_t d = 0; d < depth; d++) words[r][d] = left[r * k + d];
    split(words, planes, 8);
}

/* The unit wants four depths of each column side by side. */
AMX static void cut_right(const uint64_t *right, size_t down, size_t across, size_t depth,
                          size_t columns, Planes planes) {
    Words words __attribute__((aligned(64)));
    if (columns < SIDE || depth < STEP) memset(words, 0, sizeof words);
    for (size_t d = 0; across == 1 && d < depth; d++) /* the next strip: too many rows to guess */
        for (size_t c = SIDE + 7; c < 2 * SIDE; c += 8)
            __builtin_prefetch(right + d * down + c, 0, 2);
    for (size_t d = 0; d < depth; d++)
        for (size_t c = 0; c < columns; c++)
            words[d / 4][4 * c + d % 4] = right[d * down + c * across];
    split(words, planes, 8);
}

/* Places from `first` add up in tiles 0 to 3, or 0 and 1 if only two are left. Tiles 4 and 5 hold
 * two planes of `left`, and 6 and 7 take turns to hold one of `right`. */
AMX static void sum_places(Plane *left, Plane *right, size_t steps, int first, int places,
                           uint32_t sums[4][SIDE][SIDE]) {
    int has_four = first + 4 <= places;
    SETTLE_MEMORY();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t step = 0; step < steps; step++, left += places, right += places)
        for (int i = 0, j = first; i < first + (has_four ? 4 : 2); i += 2, j -= 2) {
            _tile_loadd(4, left[i], STEP);
            _tile_loadd(5, left[i + 1], STEP);
            if (j >= 1) {
                _tile_loadd(6, right[j - 1], STEP);
                _tile_dpbuud(0, 5, 6);
            }
            if (j >= 0) {
                _tile_loadd(7, right[j], STEP);
                _tile_dpbuud(0, 4, 7);
                _tile_dpbuud(1, 5, 7);
                _tile_loadd(6, right[j + 1], STEP);
                _tile_dpbuud(1, 4, 6);
                if (!has_four) continue;
                _tile_dpbuud(2, 5, 6);
            }
            _tile_loadd(7, right[j + 2], STEP);
            _tile_dpbuud(2, 4, 7);
            _tile_dpbuud(3, 5, 7);
            _tile_loadd(6, right[j + 3], STEP);
            _tile_dpbuud(3, 4, 6);
        }
    _tile_stored(0, sums[0], sizeof sums[0][0]);
    _tile_stored(1, sums[1], sizeof sums[0][0]);
    _tile_stored(2, sums[2], sizeof sums[0][0]);
    _tile_stored(3, sums[3], sizeof sums[0][0]);
    SETTLE_MEMORY();
}

AMX static void add_block(Planes *left, Planes *right, size_t steps, uint64_t *out, size_t n,
                          size_t rows, size_t columns) {
    uint32_t sums[8][SIDE][SIDE] __attribute__((aligned(64)));
    sum_places(*left, *right, steps, 0, 8, sums);
    sum_places(*left, *right, steps, 4, 8, sums + 4);
    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < columns; c++) {
            uint64_t total = 0;
            for (int place = 0; place < 8; place++)
                total += (uint64_t)sums[place][r][c] << 8 * place;
            out[r * n + c] += total;
        }
}

AMX static void shape_tiles(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t widths[16];
        uint8_t heights[16];
    } shapes = {1, {0}, {[0 ... 7] = STEP}, {[0 ... 7] = SIDE}};
    _tile_loadconfig(&shapes);
}

AMX static void add_slabs(const uint64_t *left, const uint64_t *right, uint64_t *out, size_t m,
                          size_t k, size_t n, int by_columns, Strip *columns, Strip *slab) {
    shape_tiles();
    size_t down = by_columns ? 1 : n, across = by_columns ? k : 1;
    for (size_t top = 0; top < m; top += SLAB_ROWS)
        for (size_t inner = 0; inner < k; inner += SLAB_STEPS * STEP) {
            size_t rows = at_most(SLAB_ROWS, m - top);
            size_t steps = at_most(SLAB_STEPS, (k - inner + STEP - 1) / STEP);
            for (size_t r = 0; r < rows; r += SIDE)
                for (size_t step = 0, d = inner; step < steps; step++, d += STEP)
                    cut_left(left + (top + r) * k + d, k, at_most(SIDE, rows - r),
                             at_most(STEP, k - d), slab[r / SIDE][step]);
            for (size_t c = 0; c < n; c += SIDE) {
                for (size_t step = 0, d = inner; step < steps; step++, d += STEP)
                    cut_right(right + d * down + c * across, down, across, at_most(STEP, k - d),
                              at_most(SIDE, n - c), (*columns)[step]);
                for (size_t r = 0; r < rows; r += SIDE)
                    add_block(slab[r / SIDE], *columns, steps, out + (top + r) * n + c, n,
                              at_most(SIDE, rows - r), at_most(SIDE, n - c));
            }
        }
    _tile_release();
}

/* `lines` rows of a left matrix, or columns of a right one, to that depth. Each has `size` bytes. */
AMX INLINE void gather(const char *start, Py_ssize_t apart, Py_ssize_t deeper, size_t lines,
                       size_t depth, int is_right, int size, Words words) {
    for (size_t line = 0; line < lines; line++)
        for (size_t d = 0; d < depth; d++) {
            uint64_t word = 0;
            memcpy(&word, start + line * apart + d * deeper, size);
            *(is_right ? &words[d / 4][4 * line + d % 4] : &words[line][d]) = word;
        }
}

AMX INLINE void cut_wide(const Matrix pair[2], size_t line, size_t d, size_t lines, size_t depth,
                         int is_right, int places, Plane *planes) {
    Words words __attribute__((aligned(64)));
    if (lines < SIDE || depth < STEP) memset(words, 0, sizeof words);
    for (const Matrix *m = pair; m < pair + 2; m++, planes += 8) {
        Py_ssize_t apart = is_right ? m->across : m->down, deeper = is_right ? m->down : m->across;
        const char *start = m->start + line * apart + d * deeper;
        if (m->size == 2) gather(start, apart, deeper, lines, depth, is_right, 2, words);
        else if (m->size == 4) gather(start, apart, deeper, lines, depth, is_right, 4, words);
        else gather(start, apart, deeper, lines, depth, is_right, 8, words);
        if (m == pair || places == 16) split(words, planes, 8);
        else split(words, planes, 4); /* with 10 places, the next step's planes overwrite two */
    }
}

AMX static void add_wide_block(Plane *left, Plane *right, size_t steps, int places,
                               const Matrix out[2], size_t top, size_t column, size_t rows,
                               size_t columns) {
    uint32_t sums[16][SIDE][SIDE] __attribute__((aligned(64)));
    for (int first = 0; first < places; first += 4)
        sum_places(left, right, steps, first, places, sums + first);
    for (size_t r = 0; r < rows; r++) {
        uint64_t *low = (uint64_t *)(out[0].start + (top + r) * out[0].down) + column;
        uint64_t *high = (uint64_t *)(out[1].start + (top + r) * out[1].down) + column;
        uint64_t fours[4][SIDE] = {0};
        for (int place = 0; place < places; place++)
            for (size_t c = 0; c < SIDE; c++)
                fours[place / 4][c] += (uint64_t)sums[place][r][c] << place % 4 * 8;
        for (size_t c = 0; c < columns; c++) {
            uint64_t middle = fours[1][c] + (fours[0][c] >> 32), word = middle << 32 | (uint32_t)fours[0][c];
            low[c] += word;
            high[c] += (middle >> 32) + fours[2][c] + (fours[3][c] << 32) + (low[c] < word);
        }
    }
}

/* `all` has the low and the high words of the left matrix, of the right one and of the result. */
AMX static void add_wide_slabs(const Matrix all[6], size_t m, size_t k, size_t n, int places,
                               Plane *columns, size_t strip) {
    shape_tiles();
    for (size_t top = 0; top < m; top += SLAB_ROWS / 2)
        for (size_t inner = 0; inner < k; inner += SLAB_STEPS * STEP) {
            size_t rows = at_most(SLAB_ROWS / 2, m - top);
            size_t steps = at_most(SLAB_STEPS, (k - inner + STEP - 1) / STEP);
            for (size_t r = 0; r < rows; r += SIDE)
                for (size_t step = 0, d = inner; step < steps; step++, d += STEP)
                    cut_wide(all, top + r, d, at_most(SIDE, rows - r), at_most(STEP, k - d), 0, places,
                             columns + (1 + r / SIDE) * strip + step * places);
            for (size_t c = 0; c < n; c += SIDE) {
                for (size_t step = 0, d = inner; step < steps; step++, d += STEP)
                    cut_wide(all + 2, c, d, at_most(SIDE, n - c), at_most(STEP, k - d), 1, places,
                             columns + step * places);
                for (size_t r = 0; r < rows; r += SIDE)
                    add_wide_block(columns + (1 + r / SIDE) * strip, columns, steps, places, all + 4,
                                   top + r, c, at_most(SIDE, rows - r), at_most(SIDE, n - c));
            }
        }
    _tile_release();
}

static int has_amx(void) {
    return __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("avx512vbmi");
}

static int may_use_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return has_amx() && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

/* These return 0, with nothing done, where the processor or the system does not allow it. */
static int add_by_amx(const uint64_t *left, const uint64_t *right, uint64_t *out, size_t m,
                      size_t k, size_t n, int by_columns) {
    if (!may_use_amx()) return 0;
    Strip *strips = aligned_alloc(64, (1 + SLAB_ROWS / SIDE) * sizeof(Strip));
    if (!strips) return 0;
    add_slabs(left, right, out, m, k, n, by_columns, strips, strips + 1);
    free(strips);
    return 1;
}

static int add_wide_by_amx(const Matrix all[6], size_t m, size_t k, size_t n, int places) {
    size_t strip = SLAB_STEPS * places + 2;
    if (!may_use_amx()) return 0;
    Plane *strips = aligned_alloc(64, (1 + SLAB_ROWS / 2 / SIDE) * strip * sizeof(Plane));
    if (!strips) return 0;
    add_wide_slabs(all, m, k, n, places, strips, strip);
    free(strips);
    return 1;
}
#else
#define add_wide_by_amx(...) 0
#define has_amx() 0
#define add_by_amx(...) 0
#endif
