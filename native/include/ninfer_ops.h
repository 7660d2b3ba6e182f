// The ops that a program can hold, one struct each, but for those that have a header of their own. Both
// backends compute what is written here.
//
// Arrays are row-major and start on 16-byte boundaries. Strides count elements unless they are named in bytes.
// Sums are FP32.
#pragma once

#include <stdint.h>

typedef uint16_t NinferBf16;

enum {
  NINFER_PAGE_TOKENS = 64,
  NINFER_SQUARES_SPAN = 128,  // columns per entry of NinferNormed.squares
  NINFER_INTERLEAVE_ROWS = 8,
  NINFER_MAX_JOINED = 4,
  NINFER_DELTA_HEAD_SIZE = 128,
  NINFER_CONV_WIDTH = 4,
  NINFER_OUTPUT_RING = 64,
  NINFER_MAX_WIDTH = 16,      // a decoding sequence's rows: its last token and the drafts
  NINFER_LONGEST_MATCH = 32,  // where NinferFindCopy stops comparing
  NINFER_BLOCK_CONV_GROUP = 16,
  NINFER_SELECTOR_CANDIDATES = 16,
  NINFER_MOST_ODDS = 20,
  NINFER_MOST_STOPS = 4,
  NINFER_BLOCK_TOKENS = 4,  // what sparse attention selects at once
  NINFER_MOST_SELECTED = 512,
  NINFER_NARROW_PADDING = 128,
  NINFER_MOST_NARROW_INPUTS = 49152,
  NINFER_IN_PROMPT = 0x40000000,  // a flag in NinferDraws.counts
};

// ---- Weights ----

// A weight is code * row scale, and in some formats also * the scale of its group of columns. An integer code counts
// from its group's zero, which is 2^(bits - 1) unless the matrix has zeros.
//
// From NINFER_FP8_GROUPS on, code * group scale may have more bits than BF16. A GPU rounds it to that, by way of FP32,
// when it looks rows up or expands a matrix for cuBLASLt, and in Hopper's matmul of more than 32 rows.
typedef enum {
  NINFER_BF16,        // checkpoint layout: codes [rows, inputs]
  NINFER_FP8,         // E4M3 codes [rows, inputs]
  NINFER_NVFP4,       // E2M1 codes [rows, inputs / 2], even column in the low nibble; E4M3 scales for groups of 16
  NINFER_FP8_GROUPS,  // as FP8, with FP32 scales for groups of 128
  NINFER_INT4,        // these have unsigned codes, as NinferPacking says, and FP16 scales for groups of 32, 64 or 128
  NINFER_INT5,
  NINFER_INT6,
  NINFER_INT8,
} NinferFormat;

// A matrix in the device's own layout, row scales included: ninfer_matrix_bytes() zeroed bytes, filled by NinferPack.
// It may be in mapped memory, which suits an embedding.
typedef struct NinferMatrix {
  void* data;
  int32_t format;
  int32_t outputs;
  int32_t inputs;     // a multiple of 16; the last group may be short
  int32_t group;      // from NINFER_FP8_GROUPS on; otherwise 0
  int32_t has_zeros;  // integers only
} NinferMatrix;

// Where a slab keeps its integer codes. Every byte and word fills from its lowest bits.
typedef enum {
  NINFER_BY_ROWS,  // [rows, inputs] of 8 bits for INT8, or else of the low 4; any more are in `high_bits` likewise
  NINFER_BY_ROWS_SIGNED,  // the same with each code's top bit flipped, so that it is two's complement
  NINFER_GPTQ,            // INT4 or INT8 in 32-bit words of one row: [inputs * bits / 32, rows]
  NINFER_AWQ,  // INT4 in 32-bit words of one column: [inputs, rows / 8]. Row r is nibble r % 8 / 2 + r % 2 * 4
} NinferPacking;

// Some rows of a matrix in checkpoint layout.
typedef struct {
  void* codes;
  uint8_t* high_bits;  // INT5 and INT6 only
  void* group_scales;  // [rows, groups], if the format has any
  uint8_t* zeros;      // [rows, groups] if the matrix has zeros, or null. They are at most 2^bits, and at most 255
  float* row_scales;
  int32_t format;
  int32_t rows;
  int32_t inputs;
  int32_t group;  // as in NinferMatrix
  int32_t packing;
} NinferSlab;

// Copies a slab into a matrix of its format and width. Slab row r becomes matrix row first_row + r, or when
// `interleaved`, first_row + r / 8 * 16 + r % 8, which is how gate rows (from 0) and up rows (from 8) are joined.
typedef struct {
  NinferSlab source;
  NinferMatrix target;
  int32_t first_row;
  int32_t interleaved;
} NinferPack;

// Rounds BF16 [rows, inputs] to nearest even, saturating, into a slab that is NINFER_BY_ROWS and has no zeros. With a
// the row's largest magnitude, and the scale of a row of zeros 1:
//
//   format       row scale                group scale
//   FP8          a / 448
//   NVFP4        a / (448 * 6)            the largest magnitude / (6 * row scale), in E4M3
//   FP8_GROUPS   1                        the largest magnitude / 448
//   integers     2^floor(log2(a)) / 256   the extreme / (-2^(bits - 1) * row scale), in BF16 and then in FP16
//
// A group's extreme is its element of the largest magnitude, the negative one of two.
typedef struct {
  const NinferBf16* source;
  NinferSlab target;
  int32_t row_scales_given;  // the target has them already
  // Also tries other group scales, and keeps the first with the least squared error: for NVFP4 from 2 codes below to 6
  // above, and for integers with 2^(bits - 1) + k / 4 in the divisor, for k from -4 to 8.
  int32_t search;
} NinferQuantize;

// Bell-shaped noise of mean 0. Element i depends on (seed, first + i) alone and is the same on both backends.
typedef struct {
  NinferBf16* target;
  int64_t count;
  int64_t first;
  uint64_t seed;
  float deviation;
} NinferRandomFill;

// Reads the bytes once and does nothing with them: the ceiling that benchmarks compare decoding with.
typedef struct {
  const void* source;
  int64_t bytes;  // a multiple of 16
} NinferReadMemory;

// ---- Steps ----

// How one slot samples, and how far it has come. The host writes it on admission; NinferSample advances it.
typedef struct {
  int32_t processed;    // tokens that the model's state covers
  int32_t known;        // tokens in the slot's history: the prompt and what was sampled
  int32_t limit;        // `known` stops here
  int32_t unsettled;    // processed tokens that the recurrent state still lacks; see NinferDeltaRule
  int32_t drafted;      // guesses that follow the known tokens in the history
  int32_t copied;       // 1 if NinferCopyDraft made them
  int32_t copy_source;  // see NinferFindCopy
  int32_t copy_length;
  uint64_t seed;
  float temperature;  // 0 is greedy
  int32_t top_k;      // 0 is unlimited
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;  // divides a seen token's logit, or multiplies it if negative; 0 is none
  int32_t biased;            // whether the slot's biases apply
  int32_t odds;              // 0, or 1 + how many of the likeliest tokens NinferFindOdds lists
  int32_t stop_count;
  int32_t stops[NINFER_MOST_STOPS];  // drawing one of these tokens lowers `limit` to `known`
  int32_t charted;                   // the leading tokens that have an entry in the slot's chart; see NinferCharted
  int32_t lag;                       // of the tokens after those, on every axis
} NinferLane;

// A run of rows that continue one slot. Sequences are in row order, without gaps; unused ones come last.
typedef struct {
  int32_t slot;
  int32_t first_row;
  int32_t rows;       // 0 if unused
  int32_t start;      // the position of the first row; written by NinferBeginStep
  int32_t unsettled;  // the lane's; likewise
  int32_t held;       // likewise: 1 if it is decoding with its lane at the limit, so that its rows will not count
} NinferSequence;

// What sets a token apart in a prompt with images or video. All zeros is plain text.
typedef struct {
  int32_t lags[3];  // its position minus its rotary position, on the axes of time, height and width
  int32_t feature;  // 1 + the row of NinferEmbed.features that stands for it, or 0
} NinferCharted;

typedef struct {
  int32_t slot;  // -1 for padding: a row that no sequence owns. Ops may leave anything in such rows, NaN included
  int32_t position;
  int32_t token;
  int32_t lags[3];  // of its position, as in NinferCharted
  int32_t feature;  // of its token, likewise
} NinferRow;

// The one batch shape. The counts are fixed when a program is recorded; the arrays change between runs.
typedef struct {
  NinferSequence* sequences;
  int32_t sequence_count;
  NinferRow* rows;
  int32_t row_count;
  int32_t width;               // decoding: the rows of every used sequence, a few. 0 for a prefill, where they vary
  const int32_t* page_tables;  // [slots, page_table_stride]
  int32_t page_table_stride;
} NinferBatch;

// A place inside a prefill's sequence. An op that takes marks also leaves, in a spare slot, the fixed state that the
// sequence's own slot would have if the step ended there. The spare slot is no sequence's, and no other mark's.
typedef struct {
  int32_t rows;  // before the mark: fewer than the sequence has, or 0 if it has no mark
  int32_t slot;
} NinferMark;

// Opens a pass over a batch: sets each sequence's start to its lane's `processed` + position_shift, and gives each row
// the token at its position + token_shift in the history, which must have room for that.
typedef struct {
  NinferBatch batch;
  // Decoding only. If not null, the batch gets the used slots of these sequences, with `width` rows each.
  const NinferSequence* members;
  const NinferLane* lanes;   // null leaves the sequences as they are
  const int32_t* histories;  // [slots, history_stride]
  int32_t history_stride;
  int32_t position_shift;
  int32_t token_shift;
  int32_t mask_token;     // unless negative, the token of every row but a sequence's first
  NinferRow* shown_rows;  // unless null, gets a copy of the rows: in mapped memory, it shows the host the drafts
  // [slots, history_stride]. If null, the rows' lags and features are 0. A masked row has no feature.
  const NinferCharted* charts;
  const NinferLane* charted_lanes;  // needed with `charts`, also where `lanes` is null
} NinferBeginStep;

// ---- Layers ----

// RMSNorm in two halves, so that it needs no pass of its own: the op that writes x multiplies by the norm's weight
// and leaves sums of squares, and the op that reads it divides its results by the root mean square.
typedef struct {
  NinferBf16* values;  // [rows, width]: x * weight
  float* squares;      // [rows, ceil(width / NINFER_SQUARES_SPAN)]: each row's entries add up to its sum of x^2
} NinferNormed;

// The residual stream, and the norm through which the next layer reads it.
typedef struct {
  float* values;             // [rows, width]
  const float* norm_weight;  // [width]
  NinferNormed normed;
} NinferResidual;

// Starts the residual stream from each row's token, or from its feature if it has one.
typedef struct {
  NinferBatch batch;
  NinferMatrix table;
  NinferResidual residual;
  const NinferBf16* features;  // [any, width], maybe mapped; null uses the tokens alone
} NinferEmbed;

// What both sides of a product are rounded to, for the tensor cores that multiply narrower numbers.
typedef enum {
  NINFER_WIDE,          // nothing is rounded
  NINFER_NARROW_FP8,    // E4M3 codes, up to 448
  NINFER_NARROW_INT8,   // two's complement codes, up to 127
  NINFER_NARROW_NVFP4,  // codes and group scales as in NINFER_NVFP4, up to 6 * 448. For weights of that format only
} NinferNarrowing;

// Rows as cuBLASLt takes them. Their number and their width are padded with zeros to multiples of
// NINFER_NARROW_PADDING.
typedef struct {
  uint8_t* codes;  // [rows, width], or half as wide
  // NVFP4 only, and never negative. They are in tiles of 128 rows by 4 groups, which lie in the order [down][across].
  // Row r and group g of a tile are at its byte 16 * (r % 32) + 4 * (r / 32) + g.
  uint8_t* group_scales;
  float* row_scales;
} NinferNarrowed;

// Rounds both sides of a product, in FP32 and to nearest even. With a a row's largest magnitude and `top` the limit
// above, the row's scale is a / top, and f = top / max(a, 2^-60). A code is x * f. In NVFP4, a group's scale s is its
// largest magnitude * f / 6, and a code is x * (f / s), or x * 0 if s is 0. A row with a NaN has that for its scale.
//
// A row of weights is its codes * their group scales, in BF16, and its own row scale multiplies the new one. Where FP8
// or NVFP4 weights become FP8, a is the most that their format holds, so FP8 stays as it is. So does NVFP4 as NVFP4,
// but that a scale's sign moves into the codes, and a scale of 0, as in the padding, becomes 2^-9 over codes of 0.
typedef struct {
  const NinferBf16* x;  // [rows, inputs]
  int32_t rows;
  NinferMatrix weights;  // at most NINFER_MOST_NARROW_INPUTS wide
  int32_t narrowing;
  NinferNarrowed narrow_x;
  NinferNarrowed narrow_weights;
} NinferNarrow;

typedef enum {
  NINFER_STORE_BF16,    // out[row, n] = y
  NINFER_STORE_FP32,    // the same in FP32
  NINFER_SWIGLU,        // out[row, n] = silu(gate) * up in BF16, from one interleaved matrix; half as many columns
  NINFER_ADD_RESIDUAL,  // residual += y, from one matrix
  NINFER_SET_RESIDUAL,  // residual = y, likewise
} NinferEpilogue;

// epilogue(y), where y = x * W^T / sqrt(mean square + eps) and W is `weights` stacked, which may differ in format.
typedef struct {
  const NinferBf16* x;   // [rows, inputs]
  const float* squares;  // as in NinferNormed; null leaves out the division
  float eps;
  int32_t rows;
  NinferMatrix weights[NINFER_MAX_JOINED];
  int32_t weight_count;
  int32_t epilogue;
  void* out;
  int32_t out_stride;  // a multiple of 8
  NinferResidual residual;
  // Unless NINFER_WIDE, x and W, which must be one matrix, are first rounded as by NinferNarrow. A GPU needs cuBLASLt
  // and such tensor cores, and those for FP8 keep as few as 14 bits of a sum.
  int32_t narrowing;
} NinferMatmul;

// out = x in BF16, after an RMSNorm with each of the weights that is not null, in turn.
typedef struct {
  const float* x;  // [rows, width]
  int32_t rows;
  int32_t width;  // a multiple of 16
  const float* first_weight;
  const float* second_weight;
  float eps;
  NinferBf16* out;
  int32_t out_stride;  // a multiple of 8
} NinferNorm;

// Keeps one row for each slot between steps. Saving takes the sequence's row at position `processed` - 1, if it has
// that one. Loading writes the sequence's first row.
typedef struct {
  NinferBatch batch;
  const NinferLane* lanes;
  int32_t save;
  NinferBf16* rows;
  int32_t stride;  // a multiple of 8, like the width
  int32_t width;
  NinferBf16* kept;  // slot 0's
  int64_t slot_bytes;
  const NinferMark* marks;  // null, or for saving in a prefill, one for each sequence
} NinferKeepRow;

// Copies the last row of sequence s to row s of `target`.
typedef struct {
  NinferBatch batch;
  NinferNormed source;
  NinferNormed target;
  int32_t width;
} NinferLastRows;

// How a page keeps one head's keys, or its values: first the codes [NINFER_PAGE_TOKENS, head_size], then any scales
// [groups of a vector, NINFER_PAGE_TOKENS]. An element is its code times its group's scale. With a the group's largest
// magnitude, the scale is rounded first, and the code is element / scale, or 0 if the scale is 0. Rounding is to
// nearest even and saturates. Kernels may round code * scale to BF16.
//
// Quantized keys, and NVFP4 values, are spread before they are rounded, so that an outlier does not swamp its group:
// element i is negated if i & (i >> 1) has an odd number of bits set, and the vector is multiplied by Sylvester's
// Hadamard matrix / sqrt(head_size). Queries are spread as their keys are, and results are brought back.
typedef enum {
  NINFER_KV_BF16,   // no scales
  NINFER_KV_INT8,   // codes from -127 to 127; groups of 64; the scale is a / 127 in FP16
  NINFER_KV_FP8,    // E4M3; groups of min(128, head_size); the scale is the least 2^e >= a / 448 for e from -32 to 32,
                    // as the byte e + 127
  NINFER_KV_NVFP4,  // E2M1, even index in the low nibble; groups of 16; the scale is max(a / 6, 2^-9) in E4M3
} NinferKvFormat;

// The order of a projected row's heads.
typedef enum {
  NINFER_NO_GATES,      // the queries, the keys, the values
  NINFER_GATES_BESIDE,  // the same, with each query followed by its gate
  NINFER_GATES_APART,   // the queries, the keys, the gates, the values
} NinferGates;

// Attention over a paged cache: normalises and rotates queries and keys, appends the keys and values, attends,
// and multiplies by sigmoid(gate). What a page holds past the end of its sequence, NaN included, has no effect,
// nor has what lies before every query's window. With no query heads, the op only appends.
typedef struct {
  NinferBatch batch;
  const NinferBf16* projected;
  int32_t projected_stride;  // a multiple of 8
  int32_t query_heads;
  int32_t kv_heads;
  int32_t head_size;        // 64, 128 or 256
  int32_t gated;            // a NinferGates
  const float* query_norm;  // [head_size] RMSNorm weights, or both null
  const float* key_norm;
  float eps;
  const float* frequencies;  // dimension j < rotary_pairs turns with j + rotary_pairs by FP32(position * frequency j)
  int32_t rotary_pairs;
  // Unless both are 0, a pair's position is less one of the row's lags: pairs 1, 4, 7 and so on take the height's, and
  // 2, 5, 8 the width's, up to these counts. The others take the time's.
  int32_t height_pairs;
  int32_t width_pairs;
  float rotary_scale;     // of the dimensions that turn: YaRN's attention factor, or 1
  float scale;            // of the scores
  int32_t window;         // a query sees keys less than this far away; 0 is unlimited
  int32_t bidirectional;  // decoding only: a query also sees the sequence's later rows
  int32_t key_format;
  int32_t value_format;
  void* pages;         // this layer's part of page 0: for each KV head its keys, then its values
  int64_t page_bytes;  // from one page to the next
  // If not 0, each slot has this many pages to itself, the page tables are unused, and page p of a sequence is page
  // p % ring_pages of its slot. They must hold window + 2 * NINFER_MAX_WIDTH tokens. Only an op that has no query heads
  // may prefill a ring; of the rows that would share a place, it stores the last.
  int32_t ring_pages;
  int64_t slot_bytes;
  NinferBf16* out;  // [rows, query_heads * head_size]
  // Unless null, [rows, budget], as NinferIndex leaves it: a query sees only those blocks, and the tokens of its own
  // block if that is incomplete. It must be causal, with no window, no ring, and at most 16 query heads to a KV head.
  const int32_t* selected;
  int32_t budget;
} NinferAttention;

// What one token does to one head's state: state[v][k] = fma(value[v], key[k], decay * state[v][k]).
typedef struct {
  float key[NINFER_DELTA_HEAD_SIZE];
  float value[NINFER_DELTA_HEAD_SIZE];
  float decay;
  float padding[3];
} NinferDeltaUpdate;

// A 16-bit state is widened when a step reads it and rounded when the step writes it: to nearest even, saturating.
typedef enum { NINFER_STATE_FP32, NINFER_STATE_FP16, NINFER_STATE_BF16 } NinferStateFormat;

// Gated DeltaNet: convolution and SiLU, L2 norms, gates, the recurrence, then RMSNorm per head times silu(z).
// A sequence that starts at position 0 ignores what its slot holds, so slots need no clearing.
//
// A decoding step of more than one row holds drafts, so it records its rows' updates and leaves them out of the state.
// The next decoding step begins by applying the first `unsettled` of them, those that were accepted. An FP32 state is
// then bit for bit what single rows would have made it. A prefill must have nothing unsettled. The rows of a held
// sequence stay out of the state whatever the width, so a held step only settles it.
//
// A sequence with a mark gets the bits that two steps would give it, so a 16-bit state is also rounded at the mark.
typedef struct {
  NinferBatch batch;
  const NinferBf16* projected;  // a row: q, k, v (the convolution's channels), z, a, b
  int32_t projected_stride;     // a multiple of 8
  int32_t key_heads;
  int32_t value_heads;
  const float* conv_weight;  // [NINFER_CONV_WIDTH, channels]; the last tap meets the current row
  const float* decay_rate;   // [value_heads]: exp(A_log)
  const float* dt_bias;      // [value_heads]
  const float* norm_weight;  // [NINFER_DELTA_HEAD_SIZE]
  float eps;
  int32_t state_format;
  void* state;                 // this layer's part of slot 0: [value_heads, value, key]
  NinferBf16* conv_ring;       // likewise: [conv_ring_rows, channels]. Position p's input is in row p % conv_ring_rows;
                               // a step leaves at least its last NINFER_CONV_WIDTH - 1 there
  NinferDeltaUpdate* updates;  // likewise: [widest batch, value_heads]. May be null if no batch is wider than 1
  int32_t conv_ring_rows;      // at least NINFER_CONV_WIDTH - 1 + max(batch.width, 1)
  int64_t slot_bytes;          // from one slot to the next
  NinferBf16* out;             // [rows, value_heads * NINFER_DELTA_HEAD_SIZE]
  int32_t sigmoid_gate;        // sigmoid(z) in place of silu(z)
  const NinferMark* marks;     // null, or in a prefill, one for each sequence
} NinferDeltaRule;

// DFlash2's convolution along a decoding sequence's rows, whose two taps depend on the row:
//   y[i, c] = sum over tap of (base[tap, c] + dynamic[i, tap, c / NINFER_BLOCK_CONV_GROUP]) * x[i - tap, c],
// where x is 0 before the sequence's first row. y goes to `out`, or if that is null is added to the residual.
typedef struct {
  NinferBatch batch;
  const NinferBf16* x;   // [rows, width]
  const float* squares;  // as in NinferMatmul: finishes the norm of x
  float eps;
  int32_t width;         // a multiple of 16
  const float* base;     // [2, width]
  const float* dynamic;  // aligned to 4 bytes only
  int32_t dynamic_stride;
  NinferBf16* out;
  NinferResidual residual;
} NinferBlockConv;

// ---- Drawing tokens ----

// What a step did for a slot.
typedef struct {
  int32_t produced;  // new tokens: the accepted drafts and one more
  int32_t drafted;   // drafts that were verified
  int32_t copied;    // the lane's
} NinferRound;

// Logits, and the lanes that draw from them.
//
// In order: bias, the repetition penalty, the other two, temperature, top-k, top-p over what is left, min-p. Ties at a
// cut are all kept; greedy takes the lowest column. The draw is the argmax of logit / temperature + gumbel_noise(seed,
// position, token), so it depends neither on the batch nor on drafts. Whatever the logits hold, NaN included, the token
// is below token_count.
typedef struct {
  NinferBatch batch;
  const float* logits;  // [sequence_count, max(batch.width, 1), logits_stride]
  int32_t logits_stride;
  int32_t columns;               // the rest is padding
  const int32_t* column_tokens;  // [columns], distinct, or -1 for unused but not all; null if column c is token c
  int32_t token_count;
  NinferLane* lanes;
  int32_t* histories;
  int32_t history_stride;
  int32_t* counts;      // [slots, token_count]: how often each token was generated, plus NINFER_IN_PROMPT if seen there
  const float* biases;  // [slots, token_count]
} NinferDraws;

// Closes a step. A prefill adds its rows to the lane's `processed` and, if that reaches `known`, draws one token.
//
// A decoding sequence has one unprocessed token, and min(drafted, width - 1) drafts. Row j draws the token at position
// known + j, with penalties that also count the j drafts before it. A draft is accepted if it equals the draw for its
// position: that is rejection sampling of a draft that was certain, and leaves every token as it would have been
// without drafts. The draws up to the first that differs from its draft, or has none, are kept, but none past `limit`
// or a stop token; `processed` gains as many, and so does `unsettled`, from 0, if the width is above 1.
//
// Kept tokens are appended to the history, counted and published. `drafted` and `copied` become 0. A lane that is
// already at its limit publishes nothing.
typedef struct {
  NinferDraws draws;
  int32_t* outputs;     // mapped [slots, NINFER_OUTPUT_RING]: the token at position p goes to p % NINFER_OUTPUT_RING
  NinferRound* rounds;  // the same, at the place of the step's first new token
} NinferSample;

// Sets the logits of the tokens that the host has ruled out to -infinity.
typedef struct {
  NinferBatch batch;
  float* logits;  // as in NinferDraws
  int32_t logits_stride;
  int32_t token_count;
  const int32_t* enabled;       // if 0, the op does nothing
  const uint32_t* masked_rows;  // mapped [slots]: bit j says that the sequence's row j of logits has a mask
  const uint32_t* masks;        // mapped [slots, slot_rows, ceil(token_count / 32)]: bit t % 32 of word t / 32 allows t
  int32_t slot_rows;
} NinferMask;

// Log-probabilities at one position, from the logits alone.
typedef struct {
  float drawn;
  int32_t tokens[NINFER_MOST_ODDS];  // from the likeliest down; of equals, the lowest first
  float logprobs[NINFER_MOST_ODDS];
} NinferOdds;

// Follows NinferSample, and publishes the odds of its new tokens for the lanes that ask. NaN and -infinity count as
// -10^30, so the results are finite.
typedef struct {
  NinferDraws draws;  // without column_tokens
  NinferOdds* odds;   // mapped, at the places of NinferSample.outputs
} NinferFindOdds;

// How well one row of logits foretold a token.
typedef struct {
  float logprob;
  int32_t best;  // the likeliest token; of equals, the lowest
  float reference_logprob;
  int32_t reference_best;
  float divergence;  // the sum over tokens of p * log(p / q), where p is the reference's probability and q the row's
} NinferTokenScore;

// Scores rows of logits, alone or against a reference's, without which its fields are 0. Logits count as in
// NinferFindOdds.
typedef struct {
  const float* logits;            // [rows, logits_stride]
  const float* reference_logits;  // the same, or null
  int32_t rows;
  int32_t logits_stride;  // a multiple of 8
  int32_t token_count;
  const int32_t* tokens;  // [rows]
  NinferTokenScore* scores;
} NinferScore;

// Draws drafts from a drafter's logits, with the noise that NinferSample will use, so that the two tend to agree.
// Row j >= skipped_rows of a decoding sequence gives draft first_draft + j - skipped_rows, at that distance from
// `known` in the history. Penalties also count the drafts before first_draft. `drafted` ends after the last.
typedef struct {
  NinferDraws draws;
  int32_t first_draft;
  int32_t skipped_rows;
} NinferDraft;

// DFlash2's selector, as a NinferDraft from draft 0 that skips one row. Each row keeps its NINFER_SELECTOR_CANDIDATES
// best penalised logits, the lower column of a tie. From left to right, candidate c then gains
// sum over r of predecessors[previous token, r] * hidden[row, r] * successors[c, r], and one is drawn by temperature
// and noise alone. The first previous token is the last known one.
typedef struct {
  NinferDraws draws;          // with at least as many used columns as candidates
  const float* hidden;        // [rows, rank]
  NinferMatrix predecessors;  // [tokens, rank], of one format
  NinferMatrix successors;
} NinferSelectDrafts;

// Finds the longest run of tokens, up to NINFER_LONGEST_MATCH, that ends the known history and also ends earlier in
// it; of equals, the latest. The lane's copy_length is its length, maybe 0, and copy_source the position after it.
typedef struct {
  NinferBatch batch;
  NinferLane* lanes;
  const int32_t* histories;
  int32_t history_stride;
  int32_t* lengths;  // mapped [slots]: copy_length, for the host
} NinferFindCopy;

// Replaces a decoding lane's drafts by width - 1 tokens copied from copy_source, one at a time so that a short cycle
// repeats. It does so if copy_length is at least least_length, or at least least_agreed_length (both above 0) when the
// lane's first draft is the first token of the copy.
typedef struct {
  NinferBatch batch;
  NinferLane* lanes;
  int32_t* histories;
  int32_t history_stride;
  int32_t least_length;
  int32_t least_agreed_length;
} NinferCopyDraft;

// ---- The host in mid-step ----

// In mapped memory. The program posts, the host answers by raising `answered` to `posted`, and the program goes on.
typedef struct {
  uint32_t posted;
  uint32_t answered;
  uint32_t aborted;  // set by the host to end this and every later wait
  uint32_t failed;   // set by a wait that ended without its answer; the step's results are then void
} NinferSignal;

// Makes the earlier ops' writes to mapped memory visible to the host, then adds 1 to `posted`.
typedef struct {
  NinferSignal* signal;
  const int32_t* enabled;  // if not null and 0, the op does nothing
} NinferPost;

// Holds back later ops until every post is answered, the host aborts, or the time is up.
typedef struct {
  NinferSignal* signal;
  const int32_t* enabled;  // likewise
  int64_t timeout_microseconds;
} NinferWait;
