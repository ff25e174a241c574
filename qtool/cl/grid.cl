/* Which block a value of the chunk belongs to, and that block's parameters.
 *
 * DIMENSIONS is how many of the grid's three matter; 0 if the chunk has one block. ALONG_VECTOR
 * says how blocks follow each other within every vector. */

#define SAME_BLOCK 0
#define NEXT_BLOCK 1
#define ANY_BLOCK 2

#if WIDE_INDEX
typedef ulong Index;
#else
typedef uint Index;
#endif

typedef struct {
    Index value, magic, shift;
} Divisor;

/* Division by multiplication, which holds for numbers below 2^31. */
QT_INLINE Index quotient(Index n, Divisor d) {
    return WIDE_INDEX ? n / d.value : (mul_hi(n, d.magic) + n) >> d.shift;
}

typedef struct {
    Index plane, row, column; /* of the chunk's first value */
    Divisor rows, columns, block_planes, block_rows, block_columns;
    Index blocks_down, blocks_across, first_block;
} Grid;

/* The place in the chunk's window of the block that holds value i of the chunk. */
QT_INLINE uint block_of(Grid grid, uint i) {
    if (DIMENSIONS == 0) return 0;
    Index column = grid.column + i, block_line = 0;
    if (DIMENSIONS >= 2) {
        Index lines = quotient(column, grid.columns), row = grid.row + lines;
        column -= lines * grid.columns.value;
        if (DIMENSIONS == 3) {
            Index planes = quotient(row, grid.rows);
            row -= planes * grid.rows.value;
            block_line = quotient(grid.plane + planes, grid.block_planes) * grid.blocks_down;
        }
        block_line += quotient(row, grid.block_rows);
    }
    return block_line * grid.blocks_across + quotient(column, grid.block_columns) -
           grid.first_block;
}

/* For each value of the vector at `start`, its block's item in an array of type t. */
QT_INLINE Vector gather(global const uchar *items, qt_type t, Grid grid, uint start, uint count) {
    if (ALONG_VECTOR == NEXT_BLOCK) return load_vector(items, block_of(grid, start), t.bits);
    Vector vector;
    UNROLLED(k, WIDTH) {
        uint block = block_of(grid, ALONG_VECTOR == SAME_BLOCK ? start : min(start + k, count - 1));
        if (t.bits == 64) put(&vector, k, ((global const ulong *)items)[block], 64);
        else if (ALONG_VECTOR == SAME_BLOCK) vector.word[k] = load_one(items, block, t);
        else put(&vector, k, load_one(items, block, t), t.bits);
    }
    return vector;
}

/* Item k of what `gather` gave. One that the whole vector shares is not packed. */
QT_INLINE int gathered(const Vector *vector, int k, qt_type t) {
    return ALONG_VECTOR == SAME_BLOCK ? (int)vector->word[0] : get(vector, k, t);
}
