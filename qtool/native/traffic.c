/* Where strips go, and what their loops fetch. */
#include "traffic.h"

void output_start(Output *o, const qt_op *op, qt_call *call) {
    o->op = op, o->call = call;
    bool pays = op->target.bits <= 32 && (op->target.bits >= 16 || qt_in_order);
    o->past_cache = pays && call->count >= qt_streamed_from;
    o->to = call->out;
    o->waiting = o->rooms[0] + CACHE_LINE, o->newest = o->rooms[1] + CACHE_LINE;
    o->length = o->sent = o->newest_length = 0;
}

/* Empties the older room. What does not fill a line goes in front of the newest strip. */
static void change_rooms(Output *o) {
    send_lines(o, o->length);
    i64 rest = o->length - o->sent;
    memcpy(o->newest - rest, o->waiting + o->sent, rest);
    o->to += o->sent;
    o->waiting = o->newest - rest, o->length = rest + o->newest_length;
    o->newest = o->rooms[o->newest < o->rooms[1]] + CACHE_LINE;
    /* The output may start within a line. */
    o->sent = MIN((i64)(-(uintptr_t)o->to % CACHE_LINE), o->length);
    memcpy(o->to, o->waiting, o->sent);
}

void *output_next(Output *o, i64 index, i64 n) {
    if (!o->past_cache) return address(o->call->out, o->op->target, index);
    change_rooms(o);
    o->newest_length = (n * o->op->target.bits + 7) / 8;
    return o->newest;
}

void output_finish(Output *o) {
    if (!o->past_cache) return;
    change_rooms(o);
    send_lines(o, o->length);
    memcpy(o->to + o->sent, o->waiting + o->sent, o->length - o->sent);
#ifdef __AVX2__
    _mm_sfence(); /* other threads see the streamed lines from here on */
#endif
}

Traffic traffic_at(Output *o, i64 index, i64 further) {
    const void *data = o->call->data, *out = o->call->out;
    i64 from = o->op->source.bits, to = o->op->target.bits;
    i64 lead = qt_in_order ? STRIP * 3 / 4 : FRONTS * STRIP, whole = index + lead;
    i64 part = qt_in_order ? whole : whole - index % lead + index % lead / FRONTS;
    Traffic t = {.streamed = o->past_cache ? o : NULL, .passing = o->past_cache && qt_in_order};
    if (to > from && !o->past_cache)
        t.wider = cursor(out, to, part), t.narrower = cursor(data, from, whole + further);
    else t.wider = cursor(data, from, part + further), t.narrower = cursor(out, to, whole);
    t.apart = t.wider.step * (qt_in_order ? 1 : STRIP / TURN);
    t.advance = t.wider.step * (qt_in_order ? FRONTS : 1);
    return t;
}
