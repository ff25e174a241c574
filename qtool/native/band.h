/* The input of a convolution, as its kernels want it.
 *
 * Think of all images, each with its padding, one below the other. A band is some lines of that,
 * few enough to stay in cache. A window in it needs no test for the image's edge. */
#ifndef QT_BAND_H
#define QT_BAND_H

#include "strip.h"

#define SPARE 256 /* bytes after a line: kernels read and write whole vectors */

typedef struct {
    char *lines, *scratch;
    i64 item;               /* bytes of a value */
    i64 repeat;             /* how often each channel is repeated */
    i64 phases;             /* places that are equal modulo this are neighbours in a line */
    i64 pixel, phase, line; /* pitches, in bytes */
    uint8_t flip;           /* makes bytes unsigned, where the instruction wants them so */
} Band;

static i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }
static i64 span_of(qt_axis a) { return (a.taps - 1) * a.dilation + 1; }
static i64 places_of(qt_axis a) { return (a.outputs - 1) * a.stride + span_of(a); }

/* Where a place lies in its line. */
static i64 place_in(const Band *band, i64 place) {
    return place % band->phases * band->phase + place / band->phases * band->pixel;
}

static void fill_line(const Band *band, char *line, i64 code) {
    if (band->item == 1) memset(line, (uint8_t)code ^ band->flip, band->line);
    else if (band->item == 2) EACH(band->line / 2) ((any_i16 *)line)[i] = (int16_t)code;
    else EACH(band->line / 4) ((any_i32 *)line)[i] = (i32)code;
}

static void copy_codes(const Band *band, void *restrict to, const void *restrict from, i64 bits,
                       i64 n) {
    const int8_t *bytes = from;
    uint8_t flip = band->flip;
    if (bits == 16) memcpy(to, from, 2 * n);
    else if (band->item == 1) EACH(n) ((uint8_t *)to)[i] = (uint8_t)bytes[i] ^ flip;
    else if (band->item == 2) EACH(n) ((any_i16 *)to)[i] = bytes[i];
    else EACH(n) ((any_i32 *)to)[i] = bytes[i];
}

/* Puts one row of an image into a line, whose other places hold padding already. */
static void load_row(const Band *band, char *line, const char *row, i64 bits,
                     const qt_convolution *c) {
    qt_axis a = c->across;
    i64 channels = c->groups * c->depth, size = bits / 8;
    i64 first = a.before < 0 ? (a.spacing - 1 - a.before) / a.spacing : 0;
    i64 stop = MIN(a.inputs, (places_of(a) - a.before + a.spacing - 1) / a.spacing);
    bool is_plain = a.spacing == 1 && band->repeat == 1; /* then the row is copied in one piece */
    for (i64 x = first, count = is_plain ? stop - first : 1; x < stop; x += count) {
        char *to = line + (a.before + x * a.spacing) * band->pixel;
        const char *from = row + x * channels * size;
        if (band->repeat == 1) copy_codes(band, to, from, bits, count * channels);
        for (i64 k = 0; band->repeat > 1 && k < channels; k++) {
            int16_t code = bits == 16 ? ((const any_i16 *)from)[k] : ((const int8_t *)from)[k];
            EACH(band->repeat) ((any_i16 *)to)[k * band->repeat + i] = code;
        }
    }
}

/* Sorts the places of `scratch` by their phase. What spills over a pixel is overwritten later. */
static void split_phases(const Band *band, char *line, i64 places) {
    i64 pixel = band->pixel, phases = band->phases;
    const char *scratch = band->scratch;
    for (i64 phase = 0; phase < phases; phase++) {
        char *to = line + phase * band->phase;
        for (i64 place = phase; place < places; place += phases, to += pixel) {
            for (i64 at = 0; at < pixel; at += sizeof(Words))
                *(Words *)(to + at) = *(const Words *)(scratch + place * pixel + at);
        }
    }
}

/* Loads `count` lines from `top` on. */
static void load_band(const Band *band, const void *images, i64 bits, const qt_convolution *c,
                      i64 top, i64 count) {
    qt_axis down = c->down;
    i64 height = places_of(down), row_bytes = c->across.inputs * c->groups * c->depth * bits / 8;
    i64 image = top / height, place = top % height;
    for (i64 i = 0; i < count; i++) {
        char *line = band->lines + i * band->line;
        i64 y = place - down.before;
        if (down.spacing > 1) y = y % down.spacing ? -1 : y / down.spacing;
        if (y < 0 || y >= down.inputs) {
            fill_line(band, line, c->padding);
        } else {
            const char *row = (const char *)images + (image * down.inputs + y) * row_bytes;
            load_row(band, band->phases > 1 ? band->scratch : line, row, bits, c);
            if (band->phases > 1) split_phases(band, line, places_of(c->across));
        }
        if (++place == height) place = 0, image++;
    }
}

#endif
