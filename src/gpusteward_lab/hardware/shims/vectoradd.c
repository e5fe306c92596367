/* The lab's workload: it succeeds only if every GPU that it was given works. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "vectoradd_ptx.h"

#define FAIL(...) (printf("Test FAILED: " __VA_ARGS__), puts(""), exit(1))
/* Calls a function of the driver API, given its parameter types, and ends on an error. */
#define CU(symbol, types, ...) check(#symbol, ((int (*) types)find(#symbol))(__VA_ARGS__))

enum { COUNT = 500, BLOCK = 128 };

static void *cuda;

static void *find(const char *symbol) {
    void *function = dlsym(cuda, symbol);
    if (!function) FAIL("%s", dlerror());
    return function;
}

static void check(const char *call, int status) {
    const char *name = NULL;
    if (!status) return;
    ((int (*)(int, const char **))find("cuGetErrorName"))(status, &name);
    FAIL("%s: %s (%d)", call, name ? name : "unknown error", status);
}

static void print_identity(int ordinal, int device) {
    char name[96];
    unsigned char uuid[16];
    CU(cuDeviceGetName, (char *, int, int), name, sizeof name, device);
    CU(cuDeviceGetUuid_v2, (void *, int), uuid, device);
    printf("GPU %d: %s (UUID: %s", ordinal, name, strstr(name, " MIG ") ? "MIG" : "GPU");
    for (int n = 0; n < 16; n++)
        printf(n <= 10 && n != 2 && n % 2 == 0 ? "-%02x" : "%02x", uuid[n]);
    puts(")");
}

static void add_vectors(int device) {
    float vectors[3][COUNT] = {0};
    for (int n = 0; n < COUNT; n++) vectors[0][n] = n, vectors[1][n] = n / 2.0f;
    void *context, *module, *kernel;
    uint64_t buffers[3];
    unsigned count = COUNT;
    CU(cuCtxCreate_v2, (void **, unsigned, int), &context, 0, device);
    const char *reserve = getenv("RESERVE_MIB");
    if (reserve) CU(cuMemAlloc_v2, (uint64_t *, size_t), buffers, (size_t)atoi(reserve) << 20);
    CU(cuModuleLoadData, (void **, const char *), &module, PTX);
    CU(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "vectoradd");
    for (int n = 0; n < 3; n++) {
        CU(cuMemAlloc_v2, (uint64_t *, size_t), &buffers[n], sizeof *vectors);
        CU(cuMemcpyHtoD_v2, (uint64_t, void *, size_t), buffers[n], vectors[n], sizeof *vectors);
    }
    void *parameters[] = {&buffers[0], &buffers[1], &buffers[2], &count};
    CU(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void **, void **),
       kernel, (COUNT + BLOCK - 1) / BLOCK, 1, 1, BLOCK, 1, 1, 0, NULL, parameters, NULL);
    CU(cuCtxSynchronize, (void));
    CU(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), vectors[2], buffers[2], sizeof *vectors);
    for (int n = 0; n < COUNT; n++)
        if (vectors[2][n] != n * 1.5f) FAIL("element %d is %g, not %g", n, vectors[2][n], n * 1.5);
    CU(cuCtxDestroy_v2, (void *), context);
}

static int test_nvidia(void) {
    int count, device;
    if (!(cuda = dlopen("libcuda.so.1", RTLD_NOW))) FAIL("%s", dlerror());
    CU(cuInit, (unsigned), 0);
    CU(cuDeviceGetCount, (int *), &count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CU(cuDeviceGet, (int *, int), &device, ordinal);
        print_identity(ordinal, device);
        add_vectors(device);
    }
    return count;
}

static int open_node(const char *path) {
    int fd = open(path, O_RDWR);
    if (fd < 0) FAIL("%s: %s", path, strerror(errno));
    return fd;
}

static void ask(int fd, const char *path, unsigned long request, void *argument) {
    if (ioctl(fd, request, argument)) FAIL("%s: ioctl %#lx: %s", path, request, strerror(errno));
}

/* The arguments are written as 64-bit words, since the DRM headers may not be installed. */
static int test_render_node(const char *path) {
    int fd = open_node(path);
    char driver[32] = {0};
    uint32_t answer[16] = {0}, id;
    ask(fd, path, 0xC0406400, (uint64_t[8]){[2] = sizeof driver - 1, (uintptr_t)driver});
    if (!strcmp(driver, "amdgpu")) {
        ask(fd, path, 0x40206445, (uint64_t[4]){(uintptr_t)answer, 0x16ul << 32 | sizeof answer});
        id = answer[0];
        ask(open_node("/dev/kfd"), "/dev/kfd", 0x80084B01, answer);
    } else if (!strcmp(driver, "i915")) {
        ask(fd, path, 0xC0106446, (uint64_t[2]){4, (uintptr_t)&id});
    } else if (!strcmp(driver, "xe")) {
        uint64_t query[5] = {0, 2, (uintptr_t)answer};
        ask(fd, path, 0xC0286440, query); /* The first call only fills in the size. */
        if (query[1] >> 32 > sizeof answer) FAIL("%s: the configuration is too long", path);
        ask(fd, path, 0xC0286440, query);
        id = answer[2] & 0xFFFF;
    } else {
        return 0;
    }
    printf("%s: %s device %04x answers its ioctls; no kernel was run\n", path, driver, id);
    return 1;
}

int main(void) {
    glob_t nodes;
    int tested = glob("/dev/nvidia*", 0, NULL, &nodes) ? 0 : test_nvidia();
    if (!glob("/dev/dri/renderD*", 0, NULL, &nodes))
        for (size_t n = 0; n < nodes.gl_pathc; n++) tested += test_render_node(nodes.gl_pathv[n]);
    if (!tested) FAIL("no GPU is visible");
    puts("Test PASSED");
    return 0;
}
