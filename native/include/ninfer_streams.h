// The ops of a residual that is several streams wide, and of the n-gram embedding that adds to it. They follow the
// conventions of ninfer_ops.h.
//
// A layer works on one stream's width, as in any other model: NinferMix fills a NinferResidual for it, the layer adds
// to that, and NinferInject shares the sum out among the streams.
#pragma once

#include "ninfer_ops.h"

enum {
  NINFER_STREAMS = 4,
  NINFER_WIDEST_STREAM = 4096,
  NINFER_NGRAM_TOKENS = 3,
  NINFER_MOST_NGRAM_HEADS = 16,
  NINFER_NGRAM_DILATION = 3,
  NINFER_NGRAM_REACH = 9,  // how far back the convolution looks: its taps less one, times the dilation
};

typedef struct {
  float* values;       // [rows, NINFER_STREAMS, width]
  NinferBf16* normed;  // the same: each stream's own RMSNorm, complete
  int32_t rows;
  int32_t width;  // a multiple of 16, up to NINFER_WIDEST_STREAM
} NinferStreams;

// Stream s gains y * 2 * sigmoid(gates[s] / NINFER_STREAMS), and is then normed.
typedef struct {
  NinferStreams streams;
  const float* y;      // [rows, width]; null adds nothing
  const float* gates;  // [rows, gates_stride], aligned to 4 bytes only; null makes every factor 1
  int32_t gates_stride;
  int32_t starts;            // what the streams held counts as 0
  const float* norm_weight;  // [NINFER_STREAMS * width]; null leaves `normed` alone
  float eps;
} NinferInject;

// x = the mean over the streams of normed * sigmoid(up * BF16(silu(lowered / NINFER_STREAMS))). A kernel may round the
// product to BF16, and the weights as it does for cuBLASLt.
//
// `layer.normed.values` gets x, and the layer's values and squares become 0. So an op that reads x with an eps of 1
// takes it as it is.
typedef struct {
  NinferStreams streams;
  const float* lowered;    // [rows, lowered_stride], of which the first up.inputs count
  int32_t lowered_stride;  // a multiple of 8
  NinferMatrix up;         // with NINFER_STREAMS * width outputs
  NinferResidual layer;    // its norm_weight is unused
} NinferMix;

// Finds each row's entries in the n-gram table.
//
// Token i is the one i places before the row's in its slot's history. From the first i >= 1 that is `separator`, or is
// before the start, they all count as `separator`. In wrapping 64-bit integers, the first half of the heads hash
// token 0 * multipliers[0] xor token 1 * multipliers[1], and the others that xor token 2 * multipliers[2]. The entry is
// the hash modulo the head's size, which is never negative, plus its offset.
typedef struct {
  NinferBatch batch;
  const int32_t* histories;
  int32_t history_stride;
  int32_t separator;
  int32_t heads;  // even
  int64_t multipliers[NINFER_NGRAM_TOKENS];
  int64_t sizes[NINFER_MOST_NGRAM_HEADS];
  int64_t offsets[NINFER_MOST_NGRAM_HEADS];
  int64_t* entries;  // [rows, heads], maybe mapped; -1 for padding
} NinferHashNgrams;

// How a record keeps its values. Each is code * any group's scale * its shard's factor, in FP32 and in that order.
typedef enum {
  NINFER_RECORD_BF16,
  NINFER_RECORD_FP8,  // E4M3
  // [width / 2] bytes of codes, the even column in the low nibble, each an index into `code_values`; then an E4M3
  // scale for each 16 columns
  NINFER_RECORD_4_BITS,
} NinferRecordFormat;

// Decodes records of a table. An entry of -1 gives zeros.
typedef struct {
  const int64_t* entries;  // [count], maybe mapped
  int32_t count;
  const uint8_t* records;  // usually mapped; aligned to 2 bytes only, and 4-bit ones to 1
  int32_t fetched;         // record i is the one for entries[i], which the host has put there, and not entry i
  int32_t format;
  int32_t width;  // a multiple of 16
  int32_t record_bytes;
  float code_values[16];
  const float* shard_factors;
  int64_t shard_entries;
  NinferBf16* out;  // [count, width]
} NinferLookUp;

// Adds an n-gram embedding to the streams, whose `normed` it leaves alone. With every norm an RMSNorm of one stream:
//   g = dot(norm(key, key_norm), norm(stream, query_norm)) / sqrt(width)
//   u = value * sigmoid(sign(g) * sqrt(max(|g|, 1e-6)))
//   c = BF16(norm(u, conv_norm))
//   stream += u + silu(the sum over taps j of conv_weight[j] * c at position - NINFER_NGRAM_REACH + j * the dilation)
// where c is 0 before position 0, whatever the slot holds.
typedef struct {
  NinferBatch batch;
  NinferStreams streams;
  const NinferBf16* projected;  // a row: each stream's key, and then the value
  int32_t projected_stride;     // a multiple of 8
  const float* key_norm;        // [NINFER_STREAMS * width], like the next two
  const float* query_norm;
  const float* conv_norm;
  float eps;
  const float* conv_weight;  // [NINFER_CONV_WIDTH, NINFER_STREAMS * width]
  NinferBf16* ring;   // slot 0's [ring_rows, NINFER_STREAMS * width]. Position p's c is in row p % ring_rows; a step
                      // leaves its last ring_rows there
  int32_t ring_rows;  // at least NINFER_NGRAM_REACH + max(batch.width, 1)
  int64_t slot_bytes;
} NinferAddNgrams;
