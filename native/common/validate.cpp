// The size contracts of ninfer_ops.h, checked once for both backends.
#include <algorithm>
#include <stdexcept>

#include "arithmetic.h"
#include "device.h"
#include "slabs.h"

namespace ninfer {
namespace {

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

void check_shape(int format, int rows, int inputs, int group, bool has_zeros) {
  require(format >= NINFER_BF16 && format <= NINFER_INT8, "unknown weight format");
  const int only_group = format == NINFER_FP8_GROUPS ? 128 : 0;
  require(is_integer(format) ? group == 32 || group == 64 || group == 128 : group == only_group,
          "the format has no groups of this size");
  require(is_integer(format) || !has_zeros, "only integers have zeros");
  require(rows > 0, "a matrix needs at least one row");
  require(inputs > 0 && inputs % 16 == 0, "a matrix's width must be a multiple of 16");
}

void check(const NinferMatrix& matrix) {
  check_shape(matrix.format, matrix.outputs, matrix.inputs, matrix.group, matrix.has_zeros);
}

void check(const NinferSlab& slab) {
  check_shape(slab.format, slab.rows, slab.inputs, slab.group, slab.zeros);
  const bool packable = slab.packing == NINFER_AWQ    ? slab.format == NINFER_INT4 && slab.rows % 8 == 0
                        : slab.packing == NINFER_GPTQ ? slab.format == NINFER_INT4 || slab.format == NINFER_INT8
                        : slab.packing == NINFER_BY_ROWS_SIGNED ? is_integer(slab.format)
                                                                : slab.packing == NINFER_BY_ROWS;
  require(packable, "the slab cannot be packed in this way");
}

void check(const NinferBatch& batch) {
  require(batch.sequence_count > 0 && batch.row_count > 0, "a batch cannot be empty");
  require(batch.width >= 0 && batch.width <= NINFER_MAX_WIDTH, "a decoding sequence has at most 16 rows");
  require(batch.width == 0 || batch.row_count == batch.width * batch.sequence_count,
          "a decoding batch must have `width` rows for each sequence");
}

void check_decoding(const NinferBatch& batch, int least_width) {
  check(batch);
  require(batch.width >= least_width, "this op takes a decoding batch, with a row for each draft");
}

void check(const NinferPack& op) {
  check(op.source);
  check(op.target);
  require(op.source.format == op.target.format && op.source.inputs == op.target.inputs &&
              op.source.group == op.target.group && bool(op.source.zeros) == bool(op.target.has_zeros),
          "a slab must have its matrix's format and width");
  require(op.first_row >= 0 && packed_row(op, op.source.rows - 1) < op.target.outputs,
          "the slab does not fit in the matrix");
}

void check(const NinferQuantize& op) {
  check(op.target);
  require(op.target.format != NINFER_BF16, "BF16 is not a quantized format");
  require(op.target.packing == NINFER_BY_ROWS && !op.target.zeros, "quantizing writes codes by rows, without zeros");
}

void check(const NinferRandomFill& op) { require(op.count > 0, "there is nothing to fill"); }
void check(const NinferReadMemory& op) {
  require(op.bytes > 0 && op.bytes % 16 == 0, "reads are multiples of 16 bytes");
}

void check(const NinferBeginStep& op) {
  check_decoding(op.batch, op.members ? 1 : 0);
  require(!op.charts || op.charted_lanes, "charts need their lanes");
}

void check(const NinferEmbed& op) {
  check(op.batch);
  check(op.table);
}

void check_narrowing(int narrowing, const NinferMatrix& weights) {
  require(narrowing >= NINFER_NARROW_FP8 && narrowing <= NINFER_NARROW_NVFP4, "unknown narrowing");
  require(narrowing != NINFER_NARROW_NVFP4 || weights.format == NINFER_NVFP4, "NVFP4 activations need NVFP4 weights");
  require(weights.inputs <= NINFER_MOST_NARROW_INPUTS, "the rows are too wide to be narrowed");
}

void check(const NinferNarrow& op) {
  require(op.rows > 0, "there are no rows to narrow");
  check(op.weights);
  check_narrowing(op.narrowing, op.weights);
}

void check(const NinferMatmul& op) {
  require(op.rows > 0, "a matmul needs at least one row");
  require(op.weight_count >= 1 && op.weight_count <= NINFER_MAX_JOINED, "a matmul joins 1 to 4 matrices");
  require(op.epilogue >= NINFER_STORE_BF16 && op.epilogue <= NINFER_SET_RESIDUAL, "unknown epilogue");
  int columns = 0;
  for (int i = 0; i < op.weight_count; i++) {
    check(op.weights[i]);
    require(op.weights[i].inputs == op.weights[0].inputs, "joined matrices must have the same width");
    columns += op.weights[i].outputs;
  }
  if (op.epilogue == NINFER_SWIGLU || writes_residual(op)) {
    require(op.weight_count == 1 && columns % 16 == 0, "this epilogue takes one matrix, of a multiple of 16 rows");
  }
  if (op.narrowing != NINFER_WIDE) {
    require(op.weight_count == 1, "a narrow matmul takes one matrix");
    check_narrowing(op.narrowing, op.weights[0]);
  }
  if (op.epilogue == NINFER_SWIGLU) columns /= 2;
  require(writes_residual(op) || (op.out_stride >= columns && op.out_stride % 8 == 0),
          "the output's stride must be a multiple of 8 that holds every column");
}

void check(const NinferNorm& op) {
  require(op.rows > 0 && op.width > 0 && op.width % 16 == 0, "a norm needs rows whose width is a multiple of 16");
  require(op.out_stride >= op.width && op.out_stride % 8 == 0,
          "the output's stride must be a multiple of 8 that holds every column");
}

void check(const NinferKeepRow& op) {
  check(op.batch);
  require(op.width > 0 && op.width % 8 == 0 && op.stride >= op.width && op.stride % 8 == 0,
          "a kept row's width and stride must be multiples of 8");
  require(!op.marks || (op.save && op.batch.width == 0), "marks are only for saving in a prefill");
}

void check(const NinferLastRows& op) {
  check(op.batch);
  require(op.width > 0 && op.width % 16 == 0, "the rows' width must be a multiple of 16");
}

void check_projection(int stride, int columns) {
  require(stride >= columns && stride % 8 == 0,
          "the projection's stride must be a multiple of 8 that holds every head");
}

void check_rotation(const auto& op, int head_size) {
  require(op.rotary_pairs >= 0 && 2 * op.rotary_pairs <= head_size, "the rotary dimensions must fit in a head");
  require(op.height_pairs >= 0 && op.width_pairs >= 0, "an axis cannot have a negative number of rotary pairs");
}

void check_budget(int budget) {
  require(budget > 0 && budget <= NINFER_MOST_SELECTED, "sparse attention selects from 1 to 512 blocks");
}

void check(const NinferAttention& op) {
  check(op.batch);
  require(op.head_size == 64 || op.head_size == 128 || op.head_size == 256,
          "the attention head size must be 64, 128 or 256");
  require(op.kv_heads > 0 && op.query_heads >= 0 && op.query_heads % op.kv_heads == 0,
          "the query heads must be a multiple of the key-value heads");
  check_rotation(op, op.head_size);
  for (const int format : {op.key_format, op.value_format}) {
    require(format >= NINFER_KV_BF16 && format <= NINFER_KV_NVFP4, "unknown format of keys or values");
  }
  require((op.key_format == NINFER_KV_BF16) == (op.value_format == NINFER_KV_BF16),
          "keys and values must both be BF16, or both be quantized");
  require(op.window >= 0 && (op.batch.width || !op.bidirectional), "only decoding can be bidirectional");
  if (op.ring_pages) {
    require(op.window && op.ring_pages * NINFER_PAGE_TOKENS >= op.window + 2 * NINFER_MAX_WIDTH,
            "a ring of pages must hold its window");
    require(op.batch.width || !op.query_heads, "a prefill can only append to a ring of pages");
  }
  if (op.selected) {
    check_budget(op.budget);
    require(!op.window && !op.bidirectional, "sparse attention is causal, and has no window");
    require(op.query_heads <= 16 * op.kv_heads, "sparse attention has at most 16 query heads to a key-value head");
  }
  check_projection(op.projected_stride, value_column(op, op.kv_heads));
}

void check(const NinferDeltaRule& op) {
  check(op.batch);
  require(op.key_heads > 0 && op.value_heads > 0 && op.value_heads % op.key_heads == 0,
          "the value heads must be a multiple of the key heads");
  require(op.state_format >= NINFER_STATE_FP32 && op.state_format <= NINFER_STATE_BF16, "unknown format of state");
  require(op.conv_ring_rows >= NINFER_CONV_WIDTH - 1 + std::max(op.batch.width, 1),
          "the convolution ring is too short for the batch's width");
  require(op.updates || op.batch.width <= 1, "a batch with drafts needs room for its updates");
  require(!op.marks || op.batch.width == 0, "marks are only for a prefill");
  check_projection(op.projected_stride,
                   2 * (op.key_heads + op.value_heads) * NINFER_DELTA_HEAD_SIZE + 2 * op.value_heads);
}

void check(const NinferExperts& op) {
  check(op.batch);
  require(op.expert_count <= NINFER_MOST_EXPERTS && op.chosen > 0 && op.chosen <= NINFER_MOST_CHOSEN &&
              op.chosen <= op.expert_count,
          "a row chooses from 1 to 15 of at most 512 experts");
  require(op.logits_stride > op.expert_count, "the logits must cover the routed experts and the shared one");
  require(op.expert_bytes > 0 && op.expert_bytes % 256 == 0, "experts lie multiples of 256 bytes apart");
  require(!op.places || op.spoiled, "experts that may be lost need flags for the slots");
  require(!op.mailbox.plea || (op.places && op.mailbox.timeout_microseconds > 0), "a plea needs places and a timeout");
  require(!op.mailbox.plea || op.batch.row_count * (op.chosen + 1) <= INT16_MAX, "a plea has too many pairs");
  const int width = op.first.gate_up.inputs;
  for (const NinferExpert& expert : {op.first, op.shared}) {
    check(expert.gate_up);
    check(expert.down);
    require(expert.gate_up.inputs == width && expert.down.outputs == width &&
                expert.gate_up.outputs == 2 * expert.down.inputs,
            "an expert's matrices must lead from the residual stream's width back to it");
  }
}

void check(const NinferScore& op) {
  require(op.rows > 0, "there must be rows to score");
  require(op.token_count > 0 && op.token_count <= op.logits_stride && op.logits_stride % 8 == 0,
          "the logits must cover every token, in rows of a multiple of 8");
}

void check(const NinferBlockConv& op) {
  check_decoding(op.batch, 1);
  require(op.width > 0 && op.width % NINFER_BLOCK_CONV_GROUP == 0, "the rows' width must be a multiple of 16");
}

void check(const NinferDraws& draws) {
  check(draws.batch);
  require(draws.columns > 0 && draws.columns <= draws.logits_stride, "the logits must cover every token");
  require(draws.column_tokens || draws.columns <= draws.token_count,
          "the logits have more columns than there are tokens");
}

void check(const NinferSample& op) { check(op.draws); }

void check(const NinferMask& op) {
  check(op.batch);
  require(op.token_count > 0 && op.token_count <= op.logits_stride, "the logits must cover every token");
  require(op.slot_rows >= std::max(op.batch.width, 1), "a slot needs a mask for each of its rows");
}

void check(const NinferFindOdds& op) {
  check(op.draws);
  require(!op.draws.column_tokens, "odds need the logits of every token");
}

void check(const NinferDraft& op) {
  check(op.draws);
  check_decoding(op.draws.batch, op.skipped_rows + 1);
  require(op.first_draft >= 0 && op.skipped_rows >= 0 &&
              op.first_draft + op.draws.batch.width - op.skipped_rows < NINFER_MAX_WIDTH,
          "a lane has at most 15 drafts");
}

void check(const NinferSelectDrafts& op) {
  check(op.draws);
  check_decoding(op.draws.batch, 2);
  require(op.draws.columns >= NINFER_SELECTOR_CANDIDATES, "the selector needs a column for each candidate");
  for (const NinferMatrix& codebook : {op.predecessors, op.successors}) {
    check(codebook);
    require(codebook.format == op.successors.format && codebook.inputs == op.successors.inputs &&
                codebook.outputs >= op.draws.token_count,
            "the codebooks must have one format and rank, and a row for every token");
  }
}

void check(const NinferFindCopy& op) { check(op.batch); }

void check(const NinferCopyDraft& op) {
  check_decoding(op.batch, 2);
  require(op.least_length > 0 && op.least_agreed_length > 0, "a copy needs a match of at least one token");
}

void check(const NinferPost&) {}
void check(const NinferWait& op) { require(op.timeout_microseconds > 0, "a wait needs a timeout"); }

void check(const NinferGrid& grid) {
  require(grid.pictures > 0 && grid.rows > 0 && grid.columns > 0, "a grid cannot be empty");
  require(grid.rows % NINFER_PATCH_BLOCK == 0 && grid.columns % NINFER_PATCH_BLOCK == 0,
          "a grid must be made of whole blocks of patches");
  require(int64_t(grid.rows) * grid.columns <= INT32_MAX / grid.pictures, "a grid has too many patches");
}

void check(const NinferPatches& op) {
  check(op.grid);
  require(op.patch_size > 0 && op.patch_size % 8 == 0, "a patch's side must be a multiple of 8");
  require(op.frames > 0 && (op.given_frames == 1 || op.given_frames == op.frames),
          "a picture must come with all of its frames, or with one");
  require(op.places_side > 0, "the table of places cannot be empty");
  require(op.width > 0 && op.width % 16 == 0, "the rows' width must be a multiple of 16");
}

void check(const NinferAffine& op) {
  check(op.weight);
  require(op.rows > 0, "a matmul needs at least one row");
  require(op.weight.outputs % 8 == 0 && op.bias, "an affine map needs a multiple of 8 outputs, and their biases");
  require(op.activation >= NINFER_IDENTITY && op.activation <= NINFER_ADD_LAYER_NORM, "unknown activation");
  require(op.activation != NINFER_ADD_LAYER_NORM || (op.residual && op.norm_weight && op.norm_bias),
          "a LayerNorm needs a residual stream, weights and biases");
}

void check(const NinferPatchAttention& op) {
  check(op.grid);
  require(op.heads > 0, "attention needs at least one head");
  require(op.head_size == 64 || op.head_size == 72, "a vision tower's head size must be 64 or 72");
}

void check(const NinferStreams& streams) {
  require(streams.rows > 0, "the streams need at least one row");
  require(streams.width > 0 && streams.width % 16 == 0 && streams.width <= NINFER_WIDEST_STREAM,
          "a stream's width must be a multiple of 16, up to 4096");
}

void check(const NinferInject& op) {
  check(op.streams);
  require(!op.gates || op.gates_stride >= NINFER_STREAMS, "there must be a gate for each stream");
}

void check(const NinferMix& op) {
  check(op.streams);
  check(op.up);
  require(op.up.outputs == NINFER_STREAMS * op.streams.width, "the mixing matrix must have a row for each channel");
  require(op.lowered_stride >= op.up.inputs && op.lowered_stride % 8 == 0,
          "the lowered rows' stride must be a multiple of 8 that holds every column");
}

void check(const NinferHashNgrams& op) {
  check(op.batch);
  require(op.heads > 0 && op.heads % 2 == 0 && op.heads <= NINFER_MOST_NGRAM_HEADS,
          "the n-gram hash has an even number of heads, up to 16");
  for (int head = 0; head < op.heads; head++) {
    require(op.sizes[head] > 0 && op.offsets[head] >= 0, "each n-gram head needs some entries of the table");
  }
}

void check(const NinferLookUp& op) {
  require(op.count > 0, "there must be entries to look up");
  require(op.format >= NINFER_RECORD_BF16 && op.format <= NINFER_RECORD_4_BITS, "unknown format of records");
  require(op.width > 0 && op.width % 16 == 0, "a record's width must be a multiple of 16");
  const int bytes_for_16 = op.format == NINFER_RECORD_BF16 ? 32 : op.format == NINFER_RECORD_FP8 ? 16 : 9;
  require(op.record_bytes >= op.width / 16 * bytes_for_16, "a record must have room for its values");
  require(op.record_bytes % 2 == 0 || op.format == NINFER_RECORD_4_BITS, "records must be aligned to 2 bytes");
  require(op.shard_entries > 0, "a shard cannot be empty");
}

void check(const NinferAddNgrams& op) {
  check(op.batch);
  check(op.streams);
  require(op.streams.rows == op.batch.row_count, "the streams must have the batch's rows");
  require(op.ring_rows >= NINFER_NGRAM_REACH + std::max(op.batch.width, 1),
          "the convolution ring is too short for the batch's width");
  check_projection(op.projected_stride, (NINFER_STREAMS + 1) * op.streams.width);
}

void check(const NinferIndex& op) {
  check(op.batch);
  check_rotation(op, NINFER_INDEX_HEAD_SIZE);
  if (op.selected) check_budget(op.budget);
  require(op.ring_rows >= NINFER_BLOCK_TOKENS - 1 + std::max(op.batch.width, 1),
          "the ring of raw keys is too short for the batch's width");
  check_projection(op.projected_stride, (op.selected ? NINFER_INDEX_HEADS + 1 : 1) * NINFER_INDEX_HEAD_SIZE);
}

}  // namespace

void validate(const Op& op) {
  std::visit([](const auto& arguments) { check(arguments); }, op);
}

}  // namespace ninfer
