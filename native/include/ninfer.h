// The C ABI of libninfer.so: devices, memory and programs. The ops are in ninfer_ops.h.
//
// cffi reads the headers without their preprocessor lines, so they hold plain declarations only. The ABI is private
// to the Python package that ships with it.
//
// A function that returns int gives 0 on success; ninfer_last_error() explains anything else. A device has one queue:
// uploads, fills, events and programs take effect in the order of the calls, and the calls do not wait for them.
// One thread at a time may use a device, except for the functions that say otherwise.
#pragma once

#include <stdint.h>

typedef struct NinferDevice NinferDevice;
typedef struct NinferEvent NinferEvent;
typedef struct NinferProgram NinferProgram;

// The calling thread's latest failure.
const char* ninfer_last_error(void);

// ---- Devices ----

enum { NINFER_CPU = -1 };

// How a thread waits for a GPU. All but the first hold for every user of that GPU in the process.
typedef enum { NINFER_SYNC_AUTO, NINFER_SYNC_SPIN, NINFER_SYNC_YIELD, NINFER_SYNC_BLOCKING } NinferSync;

typedef struct {
  int32_t ordinal;            // a CUDA ordinal, or NINFER_CPU
  int32_t processors;         // CPU: threads. CUDA: multiprocessors to size grids for; 0 takes the device's count
  int32_t portable;           // use only what every supported chip has: mma.sync and cp.async, or AVX2
  const char* cublaslt_path;  // CUDA: null multiplies large batches with the streaming matmul instead
  NinferSync sync;            // CUDA
  // CPU: for each of the first `cpu_count` CPUs, its core from 0 to `processors` - 1, or -1 to leave it out. The thread
  // that runs the queue keeps the caller's affinity, and the others are each pinned to a core that it is not on. With
  // no CPUs, they all keep the caller's.
  const int32_t* core_of_cpu;
  int32_t cpu_count;
} NinferDeviceOptions;

typedef struct {
  char name[256];
  int32_t compute_capability;  // 90 for sm_90; 0 on the CPU
  int32_t processors;
  int64_t total_bytes;
  int64_t free_bytes;
  char pci_address[32];   // such as 0000:3B:00.0; empty on the CPU
  int32_t warpgroup_mma;  // it runs Hopper's own kernels
} NinferDeviceInfo;

// Fails, with the reason, when the library was built without CUDA or the driver cannot be used.
int ninfer_cuda_device_count(int32_t* count);
int ninfer_device_open(const NinferDeviceOptions* options, NinferDevice** device);
int ninfer_device_info(NinferDevice* device, NinferDeviceInfo* info);
// Waits for the queue. The device's events and programs must be destroyed first.
void ninfer_device_close(NinferDevice* device);

// ---- Memory ----

typedef enum {
  NINFER_DEVICE_MEMORY,
  NINFER_MAPPED_MEMORY,  // host memory that ops can reach at the same address
} NinferSpace;

// New memory is zeroed and aligned to 256 bytes. Freeing waits for the queue.
int ninfer_allocate(NinferDevice* device, NinferSpace space, int64_t bytes, void** memory);
int ninfer_free(NinferDevice* device, NinferSpace space, void* memory, int64_t bytes);
// `source` may be reused as soon as the call returns.
int ninfer_upload(NinferDevice* device, void* target, const void* source, int64_t bytes);
// Waits for the queue, and reports its failures.
int ninfer_download(NinferDevice* device, void* target, const void* source, int64_t bytes);
int ninfer_fill(NinferDevice* device, void* target, uint8_t value, int64_t bytes);

typedef struct {
  void* target;
  const void* source;
  int64_t bytes;
} NinferSpan;

// Copies within the device's memory. `spans` may be reused as soon as the call returns.
int ninfer_copy(NinferDevice* device, const NinferSpan* spans, int32_t count);

// Copies between the device and any host memory, either way, beside the queue. It starts once the queue has passed the
// latest record of `after`, unless that is null, and returns when it is done. Any threads may call it at any time, but
// `after` may not be recorded meanwhile.
int ninfer_transfer(NinferDevice* device, NinferEvent* after, const NinferSpan* spans, int32_t count);

// Locks whole pages of host memory, which speeds transfers up. After a failure the memory works as before. A span may
// not cross the end of a pinned range. Any thread may call these, but they hold up the queue, so ranges should be
// small.
int ninfer_pin(NinferDevice* device, void* memory, int64_t bytes);
int ninfer_unpin(NinferDevice* device, void* memory);

// ---- Events ----

int ninfer_event_create(NinferDevice* device, NinferEvent** event);
int ninfer_event_record(NinferEvent* event);
// Waits until the queue has passed the latest record, and reports the queue's failures.
int ninfer_event_wait(NinferEvent* event);
// Both events must have been passed.
int ninfer_event_seconds_between(NinferEvent* first, NinferEvent* second, double* seconds);
void ninfer_event_destroy(NinferEvent* event);

// ---- Programs ----

int ninfer_program_create(NinferDevice* device, NinferProgram** program);
// Appends an op. `op` is the name of its struct in ninfer_ops.h, and `arguments` is such a struct, which is copied.
// Sizes are checked here; no pointer is followed, so a program can be recorded just to learn its scratch size.
int ninfer_program_record(NinferProgram* program, const char* op, const void* arguments);
// The device memory that the program may overwrite while it runs. Programs can share it.
int64_t ninfer_program_scratch_bytes(const NinferProgram* program);
// Ends recording. With `capture`, CUDA turns the program into a graph, which takes device memory.
int ninfer_program_finish(NinferProgram* program, void* scratch, int32_t capture);
int ninfer_program_run(NinferProgram* program);
// Allowed while runs are still queued.
void ninfer_program_destroy(NinferProgram* program);

// The size of a matrix in the device's own layout. Its `data` is ignored.
struct NinferMatrix;
int64_t ninfer_matrix_bytes(NinferDevice* device, const struct NinferMatrix* matrix);
