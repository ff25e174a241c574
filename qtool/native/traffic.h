/* Memory traffic that overlaps arithmetic. While a loop computes one strip, it fetches later ones,
 * and sends the one before on to memory. */
#ifndef QT_TRAFFIC_H
#define QT_TRAFFIC_H

#include "strip.h"

#define CACHE_LINE 64 /* bytes */

/* A call's output, which is written in order. A large one goes past the cache, so that the CPU need
 * not read the memory first; on Intel's, those under 16 bits a value gain too little by it. That
 * is fast only in whole cache lines, and the caller's buffer lies at any address. So each strip is
 * written to one of two `rooms`, and sent from there. */
typedef struct {
    const qt_op *op;
    qt_call *call;
    bool past_cache;
    char *waiting, *to; /* the bytes that wait in the older room, and where they belong */
    i64 length, sent;
    char *newest; /* the strip that is being written */
    i64 newest_length;
    char rooms[2][CACHE_LINE + STRIP * 4] ALIGNED;
} Output;

void output_start(Output *o, const qt_op *op, qt_call *call);

/* Where to write the next strip: `n` values from `index` on. */
void *output_next(Output *o, i64 index, i64 n);
void output_finish(Output *o);

/* Sends whole lines of those that wait, up to about `bytes`. */
QT_INLINE void send_lines(Output *o, i64 bytes) {
    char *to = o->to, *from = o->waiting;
    i64 at = o->sent, stop = MIN(at + bytes, o->length - (CACHE_LINE - 1));
    ROLLED for (; at < stop; at += CACHE_LINE) stream_line(to + at, from + at);
    o->sent = at;
}

/* An Intel core reads several pages at once faster than one after another. So in the wider of input
 * and output, each of FRONTS strips in a row fetches one part of all the next FRONTS, side by side.
 * An AMD core is faster if the fronts are neighbouring cache lines. */
#define FRONTS 4
#define TURN 16 /* values in one such fetch: a cache line of float32 */

typedef struct {
    uintptr_t next;
    i64 step; /* the bytes of TURN values */
} Cursor;

QT_INLINE Cursor cursor(const void *array, i64 bits, i64 index) {
    return (Cursor){(uintptr_t)array + (index * bits >> 3), bits * TURN / 8};
}

/* What the loop over a strip has to move. If it moves less, nothing is lost but time. */
typedef struct {
    Cursor wider, narrower;
    i64 apart, advance; /* the bytes between the fronts of `wider`, and by which they move on */
    Output *streamed;   /* if not NULL, `narrower` has only its step, which is the output's */
    bool passing;       /* whether `wider` is too large to be worth a place in the cache */
} Traffic;
#define NO_TRAFFIC ((Traffic){0})

/* That of the strip at `index`. The input is fetched another `further` values ahead. */
Traffic traffic_at(Output *o, i64 index, i64 further);

/* A hint, which cannot fault. It goes into L2, since L1 has too few misses in flight. */
#define FETCH(address) __builtin_prefetch((void *)(address), 0, 2)
/* An AMD core reads memory faster if the lines need not move on to L3 after their use. */
#define FETCH_IN_PASSING(address) __builtin_prefetch((void *)(address), 0, 0)

/* A loop calls this with each vector. Two fetches cover a narrower array of up to 16 bits. */
QT_INLINE void move_traffic(Traffic *t, u64 at) {
    if (at % (FRONTS * TURN) || !t->advance) return;
    Cursor *wider = &t->wider, *narrower = &t->narrower;
    if (t->passing) {
        UNROLLED for (i64 k = 0; k < FRONTS; k++) FETCH_IN_PASSING(wider->next + k * t->apart);
    } else {
        UNROLLED for (i64 k = 0; k < FRONTS; k++) FETCH(wider->next + k * t->apart);
    }
    wider->next += t->advance;
    if (t->streamed) {
        send_lines(t->streamed, narrower->step * FRONTS);
    } else {
        UNROLLED for (i64 k = 0; k < 2; k++) FETCH(narrower->next += narrower->step * FRONTS / 2);
    }
}

#endif
