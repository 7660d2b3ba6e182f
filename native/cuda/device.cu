// The CUDA backend's device: one stream, its memory, and programs as graphs.
#include <algorithm>
#include <array>
#include <cstring>

#include "cublaslt.cuh"
#include "matmul.cuh"
#include "warpgroup.cuh"

namespace ninfer::cuda {
namespace {

// Owns a CUDA handle. Failures to destroy one have nobody to go to.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<cudaEvent_t> make_event(unsigned flags) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, cudaEventDestroy};
}

class CudaEvent final : public Event {
 public:
  CudaEvent(cudaStream_t stream, unsigned flags) : stream_(stream), event_(make_event(flags)) {}

  void record() override { check(cudaEventRecord(event_.get(), stream_), "record an event"); }
  void wait() override { check(cudaEventSynchronize(event_.get()), "finish its work"); }

  cudaEvent_t handle() const { return event_.get(); }

  double seconds_since(const Event& earlier) const override {
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_.get(), event_.get()),
          "time two events");
    return milliseconds / 1e3;
  }

 private:
  cudaStream_t stream_;
  Owned<cudaEvent_t> event_;
};

void queue_copies(std::span<const NinferSpan> spans, cudaStream_t stream) {
  for (const NinferSpan& span : spans) {
    check(cudaMemcpyAsync(span.target, span.source, span.bytes, cudaMemcpyDefault, stream), "copy memory");
  }
}

// Stages uploads in a ring of pinned buffers. A copy from ordinary memory could wait for the whole stream.
class Uploader {
 public:
  Uploader(cudaStream_t stream, unsigned event_flags) : stream_(stream) {
    void* memory;
    check(cudaMallocHost(&memory, kBuffers * kBufferBytes), "pin its upload buffers");
    memory_ = {static_cast<char*>(memory), cudaFreeHost};
    for (auto& event : drained_) event = make_event(event_flags | cudaEventDisableTiming);
  }

  void upload(void* target, const void* source, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
      if (used_ == kBufferBytes) take_next_buffer();
      const int64_t piece = std::min(bytes - done, kBufferBytes - used_);
      char* staged = memory_.get() + current_ * kBufferBytes + used_;
      std::memcpy(staged, advance_bytes(source, done), piece);
      check(cudaMemcpyAsync(advance_bytes(target, done), staged, piece, cudaMemcpyDefault, stream_), "upload");
      used_ += round_up(piece, 256);
      done += piece;
    }
  }

 private:
  static constexpr int kBuffers = 4;
  static constexpr int64_t kBufferBytes = 4 << 20;

  void take_next_buffer() {
    check(cudaEventRecord(drained_[current_].get(), stream_), "upload");
    current_ = (current_ + 1) % kBuffers;
    used_ = 0;
    check(cudaEventSynchronize(drained_[current_].get()), "upload");
  }

  cudaStream_t stream_;
  std::shared_ptr<char> memory_;
  std::array<Owned<cudaEvent_t>, kBuffers> drained_;
  int current_ = 0;
  int64_t used_ = 0;
};

// The driver may be running code that was compiled for an older chip, so the code itself is asked.
__global__ void report_features(Features* features) {
  *features = {};
  NINFER_SINCE_SM90(features->overlapping_launches = features->bulk_copies = true);
  NINFER_ON_SM90A(features->warpgroup_mma = true);
}

unsigned schedule_flag(NinferSync sync) {
  if (sync == NINFER_SYNC_SPIN) return cudaDeviceScheduleSpin;
  return sync == NINFER_SYNC_YIELD ? cudaDeviceScheduleYield : cudaDeviceScheduleBlockingSync;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const NinferDeviceOptions& options) : ordinal_(options.ordinal) {
    if (const int count = cuda_device_count(); ordinal_ < 0 || ordinal_ >= count) {
      throw std::runtime_error("there is no GPU " + std::to_string(ordinal_) + "; CUDA sees " + std::to_string(count));
    }
    select();
    if (options.sync != NINFER_SYNC_AUTO) check(cudaSetDeviceFlags(schedule_flag(options.sync)), "choose how to wait");
    if (options.sync == NINFER_SYNC_BLOCKING) event_flags_ = cudaEventBlockingSync;
    check(cudaGetDeviceProperties(&properties_, ordinal_), "describe the GPU");
    check(cudaStreamCreateWithFlags(&gpu_.stream, cudaStreamNonBlocking), "create a stream");
    stream_ = {gpu_.stream, cudaStreamDestroy};
    uploader_ = std::make_unique<Uploader>(gpu_.stream, event_flags_);
    gpu_.multiprocessors = options.processors > 0 ? options.processors : properties_.multiProcessorCount;
    gpu_.shared_bytes_per_block = options.portable ? kPortableSharedBytes : properties_.sharedMemPerBlockOptin;

    exchange_ = {allocate(NINFER_DEVICE_MEMORY, matmul_exchange_bytes(gpu_)), cudaFree};
    const Features features = find_features(static_cast<Features*>(exchange_.get()));
    if (!options.portable) gpu_.features = features;
    gpu_.matmul_exchange = exchange_.get();
    fill(exchange_.get(), 0xFF, matmul_exchange_bytes(gpu_));
    if (options.cublaslt_path) gpu_.cublaslt = std::make_shared<CublasLt>(options.cublaslt_path, gpu_.stream);
  }

  ~CudaDevice() override {
    cudaSetDevice(ordinal_);
    cudaStreamSynchronize(gpu_.stream);
  }

  NinferDeviceInfo info() override {
    select();
    size_t free_bytes, total_bytes;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "measure its memory");
    NinferDeviceInfo info{
        {}, compute_capability(),       gpu_.multiprocessors, int64_t(total_bytes), int64_t(free_bytes),
        {}, gpu_.features.warpgroup_mma};
    std::memcpy(info.name, properties_.name, sizeof info.name);
    if (cudaDeviceGetPCIBusId(info.pci_address, sizeof info.pci_address, ordinal_) != cudaSuccess) {
      cudaGetLastError();  // a GPU that is on no bus works all the same, and the next launch must not see this
      info.pci_address[0] = 0;
    }
    return info;
  }

  void* allocate(NinferSpace space, int64_t bytes) override {
    select();
    void* memory;
    const std::string action = "allocate " + std::to_string(ceil_div(bytes, 1 << 20)) + " MiB";
    if (space == NINFER_MAPPED_MEMORY) {
      check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), action.c_str());
      std::memset(memory, 0, bytes);
    } else {
      check(cudaMalloc(&memory, bytes), action.c_str());
      fill(memory, 0, bytes);
    }
    return memory;
  }

  void free(NinferSpace space, void* memory, int64_t) override {
    select();
    synchronize();
    check(space == NINFER_MAPPED_MEMORY ? cudaFreeHost(memory) : cudaFree(memory), "free memory");
  }

  void upload(void* target, const void* source, int64_t bytes) override {
    select();
    uploader_->upload(target, source, bytes);
  }

  void download(void* target, const void* source, int64_t bytes) override {
    select();
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, gpu_.stream), "download");
    synchronize();
  }

  void fill(void* target, uint8_t value, int64_t bytes) override {
    select();
    check(cudaMemsetAsync(target, value, bytes, gpu_.stream), "fill memory");
  }

  void copy(std::span<const NinferSpan> spans) override {
    select();
    queue_copies(spans, gpu_.stream);
  }

  // The thread sleeps through both waits. A copy that waited in its stream could hold up others in the copy engine.
  void transfer(Event* after, std::span<const NinferSpan> spans) override {
    select();
    const Owned<cudaEvent_t> reached = make_event(cudaEventBlockingSync | cudaEventDisableTiming);
    const auto drain = [&] {
      check(cudaEventRecord(reached.get(), cudaStreamPerThread), "record an event");
      check(cudaEventSynchronize(reached.get()), "copy memory");
    };
    if (after) {
      check(cudaStreamWaitEvent(cudaStreamPerThread, static_cast<CudaEvent*>(after)->handle()), "wait for an event");
      drain();
    }
    // The queue's own small uploads share the copy engine, and wait behind whatever has been handed to it.
    for (size_t first = 0, end = 0; first < spans.size(); first = end) {
      for (int64_t bytes = 0; end < spans.size() && bytes < kTransferBytesAtOnce; end++) bytes += spans[end].bytes;
      queue_copies(spans.subspan(first, end - first), cudaStreamPerThread);
      drain();
    }
  }

  void pin(void* memory, int64_t bytes) override {
    select();
    check(cudaHostRegister(memory, bytes, cudaHostRegisterDefault), "pin host memory");
  }

  void unpin(void* memory) override {
    select();
    check(cudaHostUnregister(memory), "unpin host memory");
  }

  std::unique_ptr<Event> create_event() override {
    select();
    return std::make_unique<CudaEvent>(gpu_.stream, event_flags_);
  }

  int64_t matrix_bytes(const NinferMatrix& matrix) const override { return MatrixLayout(matrix).bytes(); }

  Task plan(const Op& op) override {
    select();
    return std::visit([&](const auto& arguments) { return cuda::plan(gpu_, arguments); }, op);
  }

  std::function<void()> link(std::vector<Task> tasks, void* scratch, bool capture) override {
    std::function<void()> launch_each = [this, tasks = std::move(tasks), scratch] {
      select();
      gpu_.fence();
      for (auto task = tasks.begin(); task != tasks.end(); ++task) {
        const auto next = std::find_if(task + 1, tasks.end(), [](const Task& later) { return later.first_reads.runs; });
        gpu_.upcoming = next == tasks.end() ? FirstReads{} : next->first_reads;
        task->run(scratch);
      }
    };
    if (!capture) return launch_each;
    return [this, graph = capture_graph(launch_each)] {
      select();
      check(cudaGraphLaunch(graph.get(), gpu_.stream), "launch a graph");
    };
  }

 private:
  static constexpr int64_t kTransferBytesAtOnce = 128 << 20;

  // CUDA's current device belongs to the thread, and callers may come on any.
  void select() const { check(cudaSetDevice(ordinal_), "open the GPU"); }
  void synchronize() const { check(cudaStreamSynchronize(gpu_.stream), "finish its work"); }
  int compute_capability() const { return 10 * properties_.major + properties_.minor; }

  Features find_features(Features* on_device) {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, report_features);
    cudaGetLastError();
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      throw std::runtime_error(std::string("this build of NInfer has no code for the ") + properties_.name +
                               "; reinstall it with CUDA_ARCH=" + std::to_string(compute_capability()));
    }
    check(status, "load a kernel");
    report_features<<<1, 1, 0, gpu_.stream>>>(on_device);
    check(cudaGetLastError(), "launch a kernel");
    Features features;
    download(&features, on_device, sizeof features);
    return features;
  }

  Owned<cudaGraphExec_t> capture_graph(const std::function<void()>& launch_each) {
    select();
    check(cudaStreamBeginCapture(gpu_.stream, cudaStreamCaptureModeRelaxed), "capture a graph");
    std::exception_ptr failure;
    try {
      launch_each();
    } catch (...) {
      failure = std::current_exception();  // the stream is of no use until the capture has ended
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(gpu_.stream, &captured);
    const Owned<cudaGraph_t> graph(captured, [](cudaGraph_t graph) { graph&& cudaGraphDestroy(graph); });
    if (failure) std::rethrow_exception(failure);
    check(status, "capture a graph");

    cudaGraphExec_t instance;
    check(cudaGraphInstantiate(&instance, captured), "instantiate a graph");
    const Owned<cudaGraphExec_t> executable(instance, cudaGraphExecDestroy);
    check(cudaGraphUpload(instance, gpu_.stream), "upload a graph");
    return executable;
  }

  int ordinal_;
  unsigned event_flags_ = cudaEventDefault;
  cudaDeviceProp properties_;
  Owned<cudaStream_t> stream_;
  std::unique_ptr<Uploader> uploader_;
  std::shared_ptr<void> exchange_;
  Gpu gpu_;
};

}  // namespace
}  // namespace ninfer::cuda

int ninfer::cuda_device_count() {
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw std::runtime_error("no NVIDIA driver is installed");
  }
  cuda::check(cudaGetDeviceCount(&count), "find a GPU");
  return count;
}

std::unique_ptr<ninfer::Device> ninfer::open_cuda_device(const NinferDeviceOptions& options) {
  return std::make_unique<cuda::CudaDevice>(options);
}
