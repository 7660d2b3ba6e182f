# Builds $(BUILD)/libninfer.so.
#
#   make                              for the GPUs that are present, or else for the CPU alone
#   make CUDA_ARCH="86 90a 120a"      for these GPUs; commas and sm_ prefixes are fine
#   make CUDA_ARCH=none               for the CPU alone
#   make BUILD=folder                 somewhere other than build/

BUILD ?= build
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))

MAKEFLAGS += --no-builtin-rules
ifeq ($(filter -j%,$(MAKEFLAGS)),)
  MAKEFLAGS += -j$(shell nproc)
endif

# ---- Which GPUs ----

requested := $(strip $(CUDA_ARCH))
ifeq ($(requested),)
  present := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -xE '[0-9]+\.[0-9]')
  ifneq ($(NVCC),)
    requested := $(subst .,,$(present))
  else ifneq ($(present),)
    $(warning This machine has a GPU but no nvcc, so NInfer is built for the CPU alone. \
              Install the CUDA toolkit, or set CUDA_HOME, and build again.)
  endif
endif

comma := ,
architectures := $(patsubst sm_%,%,$(filter-out none,$(subst $(comma), ,$(requested))))
architectures := $(sort $(patsubst 90,90a,$(patsubst 120,120a,$(architectures))))

# ---- What to compile ----

# The CPU kernels are compiled once for each instruction set. Keep the oldest first: of the copies of an inline
# function the linker takes the first, which every caller must be able to run.
instruction_sets := baseline $(if $(filter x86_64-%,$(shell $(CXX) -dumpmachine)),avx2 avx512)
# Every CPU with AVX2 also has F16C.
flags_avx2 := -mavx2 -mfma -mf16c
flags_avx512 := -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl

cpu_runtime := cpu/device.cpp cpu/expert_host.cpp cpu/memory.cpp cpu/queue.cpp cpu/thread_pool.cpp
cpu_kernels := $(filter-out $(cpu_runtime),$(wildcard cpu/*.cpp))

kernel_objects := $(instruction_sets:%=$(BUILD)/cpu/kernels_%.o)
objects := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard common/*.cpp) $(cpu_runtime)) $(kernel_objects)

compile := $(CXX) -std=c++20 -O3 -fPIC -fvisibility=hidden -pthread -ffp-contract=fast -fno-math-errno \
           -Wall -Wextra $(CXXFLAGS)
libraries := -pthread

ifneq ($(architectures),)
  ifeq ($(NVCC),)
    $(error CUDA_ARCH is set but there is no nvcc. Install the CUDA toolkit, or set CUDA_HOME)
  endif
  objects += $(patsubst %.cu,$(BUILD)/%.o,$(wildcard cuda/*.cu))
  compile_cuda := $(NVCC) -std=c++20 -O3 -lineinfo --threads 0 -Xcompiler -fPIC,-fvisibility=hidden,-Wall \
                  $(foreach arch,$(architectures),-gencode=arch=compute_$(arch),code=sm_$(arch)) $(NVCCFLAGS)
  # nvcc may be a link or a wrapper, so ask it where its libraries are. The runtime opens the driver by itself.
  toolkit := $(shell $(NVCC) --dryrun -c -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p')
  libraries += -L$(toolkit)/lib64 -L$(toolkit)/lib -lcudart_static -ldl -lrt
  $(BUILD)/common/abi.o: defines := -DNINFER_WITH_CUDA
endif

# ---- Rules ----

# Renamed into place, because a running process may have the old library mapped.
$(BUILD)/libninfer.so: $(objects) common/exports.map
	$(CXX) -shared -Wl,--no-undefined,--version-script=common/exports.map $(LDFLAGS) \
	  -o $@.$$$$ $(objects) $(libraries) && mv $@.$$$$ $@

$(BUILD)/%.o: %.cpp $(BUILD)/compile.command
	@mkdir -p $(@D)
	$(compile) $(defines) -MMD -MP -c $< -o $@

# All in one unit, because most of their time would go into reading the same headers. The pass that is turned off
# reorders the matmul's unrolled tile until it no longer fits in the registers.
$(kernel_objects): $(BUILD)/cpu/kernels_%.o: $(cpu_kernels) $(BUILD)/compile.command
	@mkdir -p $(@D)
	$(compile) $(flags_$*) -DNINFER_ISA=$* -fno-tree-ter -MMD -MP \
	  $(addprefix -include ,$(filter-out $<,$(cpu_kernels))) -c $< -o $@

$(BUILD)/%.o: %.cu $(BUILD)/compile_cuda.command
	@mkdir -p $(@D)
	$(compile_cuda) -MMD -MP -c $< -o $@

$(BUILD)/common/abi.o: $(BUILD)/compile_cuda.command

# Each holds a compiler's command line and is touched only when that changes.
$(BUILD)/compile.command $(BUILD)/compile_cuda.command: $(BUILD)/%.command: always
	@mkdir -p $(@D)
	@echo '$($*)' | cmp -s - $@ || echo '$($*)' > $@

# Packaging asks this, since a CUDA build depends on cuBLASLt.
print-architectures:
	@echo $(architectures)

clean:
	rm -rf $(BUILD)

.PHONY: always clean print-architectures
.DELETE_ON_ERROR:

-include $(objects:.o=.d)
