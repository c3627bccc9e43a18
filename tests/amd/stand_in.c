/* Answers as HIP's runtime does, and runs nothing. Tests read and set its variables. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int version = 60342134, initialised, count_status, load_status, launch_status, most_threads = 1024;
int shared_bytes = 65536, capturing, last_error, modules, allocations, events, synchronisations;
void (*on_launch)(unsigned *sizes, void **parameters, void *stream);
static __thread int current;

typedef struct { int device; const char *image; } Module;

static int fail(int status) { return status ? last_error = status : 0; }
int current_device(void) { return current; }

const char *hipGetErrorName(int status) { return status == 209 ? "hipErrorNoBinaryForGpu" : "hipErrorOther"; }
const char *hipGetErrorString(int status) { return "it went wrong"; }
int hipGetLastError(void) { int status = last_error; last_error = 0; return status; }
int hipRuntimeGetVersion(int *result) { *result = version; return 0; }
int hipGetDeviceCount(int *count) { initialised = 1; *count = 3; return fail(count_status); }
int hipGetDevice(int *device) { initialised = 1; *device = current; return 0; }
int hipSetDevice(int device) { current = device; return 0; }
int hipDeviceSynchronize(void) { synchronisations++; return 0; }
int hipStreamSynchronize(void *stream) { synchronisations++; return fail(capturing ? 900 : 0); }
int hipStreamIsCapturing(void *stream, unsigned *status) { *status = capturing; return 0; }

int hipGetDevicePropertiesR0600(char *properties, int device) {
  const char *names[] = {"gfx942:sramecc+:xnack-", "gfx1100", "gfx906:sramecc+:xnack-"};
  int *words = (int *)properties;
  memset(properties, 0, 1472);
  strcpy(properties, "Stand-in");
  strcpy(properties + 1160, names[device]);
  words[296 / 4] = shared_bytes;
  words[308 / 4] = device == 1 ? 32 : 64;
  words[336 / 4] = INT32_MAX, words[340 / 4] = words[344 / 4] = 65536;
  words[388 / 4] = device == 1 ? 48 : 304;
  return 0;
}

int hipModuleLoadData(Module **module, const char *image) {
  if (load_status || memcmp(image, "\177ELF", 4)) return fail(load_status ? load_status : 200);
  *module = malloc(sizeof(Module));
  **module = (Module){current, image};
  modules++;
  return 0;
}
int hipModuleGetFunction(Module **function, Module *module, const char *name) { *function = module; return 0; }
int hipModuleUnload(Module *module) { free(module); modules--; return 0; }
int hipFuncGetAttribute(int *value, unsigned attribute, Module *function) {
  *value = most_threads;
  return fail(attribute != 0);
}

static int launch(Module *function, unsigned *sizes, void *stream, void **parameters) {
  if (launch_status || function->device != current) return fail(launch_status ? launch_status : 101);
  on_launch(sizes, parameters, stream);
  return 0;
}
#define SIZES unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared
int hipModuleLaunchKernel(Module *function, SIZES, void *stream, void **parameters, void **extra) {
  return extra ? fail(1) : launch(function, (unsigned[]){x, y, z, bx, by, bz, shared, 0}, stream, parameters);
}
int hipModuleLaunchCooperativeKernel(Module *function, SIZES, void *stream, void **parameters) {
  return launch(function, (unsigned[]){x, y, z, bx, by, bz, shared, 1}, stream, parameters);
}

/* Only the page at 0x1000 is pinned, and the device sees it at 0x9000. */
int hipPointerGetAttribute(uintptr_t *result, unsigned attribute, uintptr_t address) {
  if (attribute != 3 || address >> 12 != 1) return fail(1);
  *result = address + 0x8000;
  return 0;
}

int hipMalloc(void **memory, size_t size) {
  *memory = malloc(size);
  memset(*memory, 0xAB, size < 1 << 25 ? size : 0);
  allocations++;
  return 0;
}
int hipFree(void *memory) { free(memory); allocations--; return 0; }
int hipMemsetAsync(void *memory, int byte, size_t size, void *stream) {
  memset(memory, byte, size < 4096 ? size : 4096);
  return 0;
}
int hipMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) { memcpy(to, from, size); return 0; }

int hipEventCreateWithFlags(uintptr_t *event, unsigned flags) { *event = ++events; return 0; }
int hipEventRecord(void *event, void *stream) { return 0; }
int hipEventSynchronize(void *event) { return 0; }
int hipEventElapsedTime(float *milliseconds, void *start, void *end) { *milliseconds = 2.5; return 0; }
int hipEventDestroy(void *event) { events--; return 0; }
