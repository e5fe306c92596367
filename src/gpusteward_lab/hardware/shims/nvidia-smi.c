/* A stand-in for nvidia-smi that lists and queries the visible GPUs. Exit codes follow its manual. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

/* Calls an NVML function, whose type follows from the arguments given. */
#define NVML(symbol, types, ...) ((int (*) types)dlsym(library, #symbol))(__VA_ARGS__)

#define QUERY "--query-gpu="

enum { NOT_SUPPORTED = 3, UNKNOWN_FIELD = -1 };
enum { BAD_ARGUMENT = 2, NO_DEVICES = 6, NO_LIBRARY = 12 };

static void *library;

static const char *describe(int status) {
    return ((const char *(*)(int))dlsym(library, "nvmlErrorString"))(status);
}

static void list_instances(void *gpu) {
    unsigned most = 0;
    NVML(nvmlDeviceGetMaxMigDeviceCount, (void *, unsigned *), gpu, &most);
    for (unsigned index = 0; index < most; index++) {
        void *mig;
        char name[96], uuid[96];
        if (NVML(nvmlDeviceGetMigDeviceHandleByIndex, (void *, int, void **), gpu, index, &mig) ||
            NVML(nvmlDeviceGetName, (void *, char *, int), mig, name, sizeof name) ||
            NVML(nvmlDeviceGetUUID, (void *, char *, int), mig, uuid, sizeof uuid))
            continue;
        printf("  %-15s Device %2u: (UUID: %s)\n", strstr(name, "MIG "), index, uuid);
    }
}

/* Writes one field of a query into `text`, and returns NVML's status. */
static int read_field(void *gpu, const char *field, char text[96]) {
    unsigned words[17] = {0};
    unsigned long long wide[3] = {0};
    int status;
#define IS(name) !strcmp(field, name)
#define GET(symbol, result) (status = NVML(symbol, (void *, void *), gpu, result))
#define PRINT(...) (sprintf(text, __VA_ARGS__), status)
    if (IS("uuid")) return NVML(nvmlDeviceGetUUID, (void *, char *, int), gpu, text, 96);
    if (IS("name")) return NVML(nvmlDeviceGetName, (void *, char *, int), gpu, text, 96);
    if (IS("driver_version")) return NVML(nvmlSystemGetDriverVersion, (char *, int), text, 96);
    if (IS("pci.bus_id"))
        return GET(nvmlDeviceGetPciInfo_v3, words), PRINT("%.32s", (char *)(words + 9));
    if (IS("pci.device_id")) return GET(nvmlDeviceGetPciInfo_v3, words), PRINT("0x%08X", words[7]);
    if (IS("memory.total")) return GET(nvmlDeviceGetMemoryInfo, wide), PRINT("%llu", wide[0] >> 20);
    if (IS("memory.used")) return GET(nvmlDeviceGetMemoryInfo, wide), PRINT("%llu", wide[2] >> 20);
    if (IS("power.draw")) return GET(nvmlDeviceGetPowerUsage, words), PRINT("%.2f", words[0] / 1e3);
    if (IS("utilization.gpu"))
        return GET(nvmlDeviceGetUtilizationRates, words), PRINT("%u", words[0]);
    if (IS("temperature.gpu")) {
        status = NVML(nvmlDeviceGetTemperature, (void *, int, void *), gpu, 0, words);
        return PRINT("%u", words[0]);
    }
    if (IS("mig.mode.current")) {
        status = NVML(nvmlDeviceGetMigMode, (void *, void *, void *), gpu, words, words + 1);
        return PRINT("%s", words[0] ? "Enabled" : "Disabled");
    }
    int uncorrected = IS("ecc.errors.uncorrected.volatile.total");
    if (!uncorrected && strcmp(field, "ecc.errors.corrected.volatile.total")) return UNKNOWN_FIELD;
    status = NVML(nvmlDeviceGetTotalEccErrors, (void *, int, int, void *), gpu, uncorrected, 0, wide);
    return PRINT("%llu", wide[0]);
}

static int query(void *gpu, const char *fields) {
    char *rest = strdupa(fields), text[96];
    for (char *field; (field = strsep(&rest, ","));) {
        int status = read_field(gpu, field, text);
        if (status == UNKNOWN_FIELD) {
            printf("Field \"%s\" is not a valid field to query.\n", field);
            return BAD_ARGUMENT;
        }
        if (status) snprintf(text, 96, "[%s]", status == NOT_SUPPORTED ? "N/A" : describe(status));
        printf("%s%s", text, rest ? ", " : "\n");
    }
    return 0;
}

static int list(unsigned index, const char *fields) {
    void *gpu;
    char name[96], uuid[96];
    int status = NVML(nvmlDeviceGetHandleByIndex_v2, (unsigned, void **), index, &gpu);
    if (!status && fields) return query(gpu, fields);
    if (!status) status = NVML(nvmlDeviceGetName, (void *, char *, int), gpu, name, sizeof name);
    if (!status) status = NVML(nvmlDeviceGetUUID, (void *, char *, int), gpu, uuid, sizeof uuid);
    if (status)
        printf("Unable to determine the device handle for GPU %u: %s\n", index, describe(status));
    else
        printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
    if (!status) list_instances(gpu);
    return status;
}

int main(int argc, char **argv) {
    const char *fields = NULL;
    if (argc == 3 && !strncmp(argv[1], QUERY, strlen(QUERY)) &&
        !strcmp(argv[2], "--format=csv,noheader,nounits")) {
        fields = argv[1] + strlen(QUERY);
    } else if (argc > 2 || (argc == 2 && strcmp(argv[1], "-L") && strcmp(argv[1], "--list-gpus"))) {
        fputs("This stand-in for nvidia-smi takes only -L, or --query-gpu as plain CSV.\n", stderr);
        return BAD_ARGUMENT;
    }
    if (!(library = dlopen("libnvidia-ml.so.1", RTLD_NOW))) {
        printf("NVIDIA-SMI could not load NVML: %s\n", dlerror());
        return NO_LIBRARY;
    }
    unsigned count = 0;
    int status = NVML(nvmlInitWithFlags, (unsigned), 0);
    if (!status) status = NVML(nvmlDeviceGetCount_v2, (unsigned *), &count);
    if (status) {
        printf("Failed to initialize NVML: %s\n", describe(status));
        return status;
    }
    if (!count) {
        puts("No devices were found");
        return NO_DEVICES;
    }
    char version[80];
    if (argc == 1 && !NVML(nvmlSystemGetDriverVersion, (char *, int), version, sizeof version))
        printf("Driver Version: %s\n", version);
    for (unsigned index = 0; index < count; index++) {
        int result = list(index, fields);
        if (result) status = result;
    }
    return status;
}
