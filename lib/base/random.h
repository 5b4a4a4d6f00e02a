/* Seeded random numbers and hashing, from the SplitMix64 generator. Runs and stored fingerprints
 * depend on these exact bits. */
#ifndef AG_BASE_RANDOM_H
#define AG_BASE_RANDOM_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Advances *state, which starts as the seed. */
static inline uint64_t ag__random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z          = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z          = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* In [0, 1). */
static inline double ag__random_uniform(uint64_t *state) {
    return (double)(ag__random(state) >> 11) * 0x1p-53;
}

/* Mean 0, deviation 1 (Box-Muller). */
static inline double ag__random_normal(uint64_t *state) {
    double radius = sqrt(-2 * log(1 - ag__random_uniform(state)));
    return radius * cos(6.283185307179586 * ag__random_uniform(state));
}

/* Folds a word into a hash; also derives one seed from another. */
static inline uint64_t ag__hash_word(uint64_t hash, uint64_t word) {
    uint64_t state = ag__random(&hash) ^ word;
    return ag__random(&state);
}

/* Tells contents apart and detects damage. It is not cryptographic. */
static inline uint64_t ag__hash_bytes(uint64_t hash, const void *bytes, size_t length) {
    const unsigned char *at = bytes;
    uint64_t             word;
    hash = ag__hash_word(hash, length);
    for (; length >= sizeof word; at += sizeof word, length -= sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    word = 0;
    if (length) memcpy(&word, at, length);
    return ag__hash_word(hash, word);
}

#endif
