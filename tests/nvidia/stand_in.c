/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1. It keeps the driver's rules and runs no kernel.

   It is compiled against NVIDIA's own cuda.h, whose macros give its functions their versioned names. */

#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Tests set these. */
int version = 13000, device_count = 2, capabilities[2] = {90, 90}, most_shared = 232448, most_threads = 1024;
int load_status, launch_status, allocation_status, capturing, fault;
CUdeviceptr pinned, pinned_on_device;
void (*on_launch)(const CUlaunchConfig *config, void **parameters, int device);

/* Tests read these. Work that is put on a stream moves the device's clock. */
int initialized_by, loads, live_modules, live_events, live_allocations, pinned_allocations, fills, encodings;
size_t scratch_bytes;
char image[1 << 16], symbol[256];
float clock_ms;

struct CUctx_st { int device, is_green; };
struct CUmod_st { CUcontext context; int most_dynamic_shared, allows_large_clusters; };
struct CUevent_st { float time; };

static struct CUctx_st primary[2] = {{0}, {1}}, green[2] = {{0, 1}, {1, 1}}, separate = {0};
static __thread CUcontext current;

#define REQUIRE(condition, status) if (!(condition)) return CUDA_ERROR_##status
#define INITIALIZED REQUIRE(initialized_by == getpid(), NOT_INITIALIZED)
#define IN_CONTEXT INITIALIZED; REQUIRE(current, INVALID_CONTEXT)
#define GIVE(place, value) return *(place) = (value), CUDA_SUCCESS

/* A green context is the primary one with fewer multiprocessors, so the two share their modules. */
static CUcontext owner(void) { return current && current->is_green ? &primary[current->device] : current; }
void enter_green(int device) { current = &green[device]; }
void enter_separate(void) { current = &separate; }
int is_in_green(void) { return current && current->is_green; }

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { GIVE(count, device_count); }

CUresult cuInit(unsigned flags) {
  REQUIRE(device_count, NO_DEVICE);
  if (!initialized_by) initialized_by = getpid();
  INITIALIZED;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *result) { GIVE(result, version); }
CUresult cuGetErrorName(CUresult status, const char **name) { GIVE(name, "CUDA_ERROR_OF_THE_STAND_IN"); }
CUresult cuGetErrorString(CUresult status, const char **text) { GIVE(text, "it was refused"); }
CUresult cuDeviceGetCount(int *count) { INITIALIZED; GIVE(count, device_count); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { INITIALIZED; GIVE(device, ordinal); }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "Stand-in", size); return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  INITIALIZED;
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, capabilities[device] / 10);
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: GIVE(value, capabilities[device] % 10);
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, most_shared);
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: GIVE(value, 65536);
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: GIVE(value, 132);
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: GIVE(value, 32);
  default: GIVE(value, 1);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice d) { INITIALIZED; GIVE(context, &primary[d]); }
CUresult cuCtxGetCurrent(CUcontext *context) { INITIALIZED; GIVE(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { INITIALIZED; GIVE(&current, context); }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; GIVE(device, current->device); }
CUresult cuCtxSynchronize(void) { IN_CONTEXT; REQUIRE(!capturing, STREAM_CAPTURE_UNSUPPORTED); return 0; }

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx *context) {
  IN_CONTEXT;
  GIVE(context, current->is_green ? (CUgreenCtx)current : NULL);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  GIVE(status, capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuModuleLoadData(CUmodule *module, const void *data) {
  IN_CONTEXT;
  if (load_status) return load_status;
  strncpy(image, data, sizeof image - 1);
  loads++, live_modules++;
  *module = malloc(sizeof **module);
  GIVE(*module, ((struct CUmod_st){current, 48 * 1024}));
}

CUresult cuModuleUnload(CUmodule module) {
  REQUIRE(module->context == owner(), INVALID_HANDLE);
  live_modules--, free(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  strncpy(symbol, name, sizeof symbol - 1);
  GIVE(function, (CUfunction)module);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  GIVE(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? most_threads : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    GIVE(&((CUmodule)function)->allows_large_clusters, value);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= most_shared, INVALID_VALUE);
  GIVE(&((CUmodule)function)->most_dynamic_shared, value);
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address) {
  IN_CONTEXT;
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && address == pinned, INVALID_VALUE);
  GIVE((CUdeviceptr *)data, pinned_on_device);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  CUmodule module = (CUmodule)function;
  IN_CONTEXT;
  REQUIRE(module->context == owner(), INVALID_HANDLE);
  REQUIRE(config->gridDimX && config->gridDimY - 1 < 65535 && config->gridDimZ - 1 < 65535, INVALID_VALUE);
  REQUIRE(config->sharedMemBytes <= module->most_dynamic_shared && !extra, INVALID_VALUE);
  for (unsigned k = 0; k < config->numAttrs; k++) {
    CUlaunchAttributeValue value = config->attrs[k].value;
    if (config->attrs[k].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    REQUIRE(value.clusterDim.y == 1 && value.clusterDim.z == 1, INVALID_CLUSTER_SIZE);
    REQUIRE(config->gridDimX % value.clusterDim.x == 0, INVALID_CLUSTER_SIZE);
    REQUIRE(value.clusterDim.x <= (module->allows_large_clusters ? 16 : 8), INVALID_CLUSTER_SIZE);
  }
  if (launch_status) return launch_status;
  clock_ms += 0.25f * config->gridDimX;
  on_launch(config, parameters, current->device);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream,
                        void **parameters, void **extra) {
  CUlaunchConfig config = {x, y, z, block_x, block_y, block_z, shared, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  IN_CONTEXT;
  if (allocation_status) return allocation_status;
  live_allocations++;
  GIVE(address, 1ULL << 40);
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
  IN_CONTEXT;
  pinned_allocations++;
  GIVE(memory, memset(malloc(size), 0xAB, size));
}

CUresult cuStreamSynchronize(CUstream stream) { REQUIRE(!capturing, STREAM_CAPTURE_UNSUPPORTED); return fault; }

CUresult cuMemFree(CUdeviceptr address) { GIVE(&live_allocations, live_allocations - (address == 1ULL << 40)); }

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  scratch_bytes = size;
  return cuMemAlloc(address, size);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

/* It keeps the rules that cuda.h gives, and fills the map with what it is told, for at most three dimensions. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *gaps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const int sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2}, row = box[0] * sizes[type];
  IN_CONTEXT;
  REQUIRE((size_t)map % 64 == 0 && (size_t)address % 16 == 0 && rank - 1 < 3 && !interleave, INVALID_VALUE);
  REQUIRE(row % 16 == 0 && (!swizzle || row <= 16 << swizzle), INVALID_VALUE);
  REQUIRE(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16, INVALID_VALUE);
  cuuint64_t words[16] = {(size_t)address, type | 1 << 21, swizzle, fill};
  for (unsigned k = 0; k < rank; k++) {
    REQUIRE(shape[k] - 1 < 1ULL << 32 && box[k] - 1 < 256 && gaps[k] == 1, INVALID_VALUE);
    REQUIRE(!k || (strides[k - 1] % 16 == 0 && strides[k - 1] < 1ULL << 40), INVALID_VALUE);
    words[4 + 3 * k] = shape[k], words[5 + 3 * k] = k ? strides[k - 1] : 0, words[6 + 3 * k] = box[k];
  }
  memcpy(map, words, sizeof words);
  GIVE(&encodings, encodings + 1);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream stream) {
  REQUIRE(address == 1ULL << 40, INVALID_VALUE);
  fills++;
  GIVE(&clock_ms, clock_ms + 8);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  live_events++;
  GIVE(event, malloc(sizeof **event));
}

CUresult cuEventDestroy(CUevent event) { live_events--, free(event); return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { GIVE(&event->time, clock_ms); }
CUresult cuEventSynchronize(CUevent event) { return CUDA_SUCCESS; }

/* The real library has both names too. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { GIVE(ms, end->time - start->time); }
