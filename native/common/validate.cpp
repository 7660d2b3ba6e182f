// The size contracts of ninfer_ops.h, checked once for both backends.
#include <algorithm>
#include <stdexcept>

#include "arithmetic.h"
#include "device.h"

namespace ninfer {
namespace {

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

void check_shape(int format, int rows, int inputs) {
  require(format >= NINFER_BF16 && format <= NINFER_NVFP4, "unknown weight format");
  require(rows > 0, "a matrix needs at least one row");
  require(inputs > 0 && inputs % 16 == 0, "a matrix's width must be a multiple of 16");
}

void check(const NinferMatrix& matrix) { check_shape(matrix.format, matrix.outputs, matrix.inputs); }
void check(const NinferSlab& slab) { check_shape(slab.format, slab.rows, slab.inputs); }

void check(const NinferBatch& batch) {
  require(batch.sequence_count > 0 && batch.row_count > 0, "a batch cannot be empty");
  require(batch.width == 0 || batch.row_count == batch.width * batch.sequence_count,
          "a decoding batch must have `width` rows for each sequence");
}

void check(const NinferPack& op) {
  check(op.source);
  check(op.target);
  require(op.source.format == op.target.format && op.source.inputs == op.target.inputs,
          "a slab must have its matrix's format and width");
  require(op.first_row >= 0 && packed_row(op, op.source.rows - 1) < op.target.outputs,
          "the slab does not fit in the matrix");
}

void check(const NinferQuantize& op) {
  check(op.target);
  require(op.target.format != NINFER_BF16, "BF16 is not a quantized format");
}

void check(const NinferRandomFill& op) { require(op.count > 0, "there is nothing to fill"); }
void check(const NinferReadMemory& op) {
  require(op.bytes > 0 && op.bytes % 16 == 0, "reads are multiples of 16 bytes");
}
void check(const NinferBeginStep& op) { check(op.batch); }

void check(const NinferEmbed& op) {
  check(op.batch);
  check(op.table);
}

void check(const NinferMatmul& op) {
  require(op.rows > 0, "a matmul needs at least one row");
  require(op.weight_count >= 1 && op.weight_count <= NINFER_MAX_JOINED, "a matmul joins 1 to 4 matrices");
  require(op.epilogue >= NINFER_STORE_BF16 && op.epilogue <= NINFER_ADD_RESIDUAL, "unknown epilogue");
  int columns = 0;
  for (int i = 0; i < op.weight_count; i++) {
    check(op.weights[i]);
    require(op.weights[i].inputs == op.weights[0].inputs, "joined matrices must have the same width");
    columns += op.weights[i].outputs;
  }
  if (op.epilogue == NINFER_SWIGLU || op.epilogue == NINFER_ADD_RESIDUAL) {
    require(op.weight_count == 1 && columns % 16 == 0, "this epilogue takes one matrix, of a multiple of 16 rows");
  }
  if (op.epilogue == NINFER_SWIGLU) columns /= 2;
  require(op.epilogue == NINFER_ADD_RESIDUAL || (op.out_stride >= columns && op.out_stride % 8 == 0),
          "the output's stride must be a multiple of 8 that holds every column");
}

void check(const NinferLastRows& op) {
  check(op.batch);
  require(op.width > 0 && op.width % 16 == 0, "the rows' width must be a multiple of 16");
}

void check_projection(int stride, int columns) {
  require(stride >= columns && stride % 8 == 0,
          "the projection's stride must be a multiple of 8 that holds every head");
}

void check(const NinferAttention& op) {
  check(op.batch);
  require(op.head_size == 64 || op.head_size == 128 || op.head_size == 256,
          "the attention head size must be 64, 128 or 256");
  require(op.kv_heads > 0 && op.query_heads > 0 && op.query_heads % op.kv_heads == 0,
          "the query heads must be a multiple of the key-value heads");
  require(op.rotary_pairs >= 0 && 2 * op.rotary_pairs <= op.head_size, "the rotary dimensions must fit in a head");
  check_projection(op.projected_stride, (op.query_heads * (op.gated ? 2 : 1) + 2 * op.kv_heads) * op.head_size);
}

void check(const NinferDeltaRule& op) {
  check(op.batch);
  require(op.key_heads > 0 && op.value_heads > 0 && op.value_heads % op.key_heads == 0,
          "the value heads must be a multiple of the key heads");
  require(op.conv_ring_rows >= NINFER_CONV_WIDTH - 1 + std::max(op.batch.width, 1),
          "the convolution ring is too short for the batch's width");
  check_projection(op.projected_stride,
                   2 * (op.key_heads + op.value_heads) * NINFER_DELTA_HEAD_SIZE + 2 * op.value_heads);
}

void check(const NinferSample& op) {
  check(op.batch);
  require(op.token_count > 0 && op.token_count <= op.logits_stride, "the logits must cover every token");
}

void check(const NinferPost&) {}
void check(const NinferWait& op) { require(op.timeout_microseconds > 0, "a wait needs a timeout"); }

}  // namespace

void validate(const Op& op) {
  std::visit([](const auto& arguments) { check(arguments); }, op);
}

}  // namespace ninfer
