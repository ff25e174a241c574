/* Copies a matrix of bytes into another. Steps that change places transpose it. */

typedef struct {
    ulong rows, columns;
    ulong row_step, column_step; /* in `from` */
    ulong first, pitch;          /* in `to` */
} MatrixCopy;

KERNEL copy_matrix(global const uchar *from, MatrixCopy copy, global uchar *to) {
    ulong index = get_global_id(0), row = index / copy.columns, column = index - row * copy.columns;
    if (row >= copy.rows) return;
    to[copy.first + row * copy.pitch + column] =
        from[row * copy.row_step + column * copy.column_step];
}
