/* A stand-in for NVIDIA's libnvidia-ml.so.1. FAKE_NVML describes the host:
 *
 *     driver;name,major,minor,total MiB,used MiB,ECC errors,NVML error,MIG instances;...
 *
 * The driver "stuck" never answers, and an empty one is not loaded.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, NOT_LOADED = 9, MOST = 32, MIG_SLOTS = 7 };

typedef struct {
    char name[64], uuid[64];
    int major, minor, ecc, error, mig;
    unsigned long long total, used;
} Gpu;
typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} Memory;

static char driver[32];
static Gpu gpus[MOST], instances[MOST][MIG_SLOTS];
static unsigned count;

int nvmlInitWithFlags(unsigned flags) {
    const char *text = getenv("FAKE_NVML");
    if (!text || sscanf(text, "%31[^;]", driver) != 1) return NOT_LOADED;
    while (!strcmp(driver, "stuck")) pause();
    for (count = 0; count < MOST && (text = strchr(text, ';')); count++) {
        Gpu *gpu = &gpus[count];
        if (sscanf(++text, "%63[^,],%d,%d,%llu,%llu,%d,%d,%d", gpu->name, &gpu->major, &gpu->minor,
                   &gpu->total, &gpu->used, &gpu->ecc, &gpu->error, &gpu->mig) != 8)
            return INVALID;
        sprintf(gpu->uuid, "GPU-%08x-0000-0000-0000-000000000000", 0xabc0 + count);
    }
    return OK;
}

int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "%s", driver), OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = count, OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { return snprintf(out, size, "%s", gpu->name), OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) { return snprintf(out, size, "%s", gpu->uuid), OK; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *out) { return *out = MIG_SLOTS, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    if (index >= count) return INVALID;
    *out = &gpus[index];
    return gpus[index].error;
}

int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    *major = gpu->major, *minor = gpu->minor;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *out) {
    out->total = gpu->total << 20, out->used = gpu->used << 20, out->free = out->total - out->used;
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int kind, int counter, unsigned long long *out) {
    *out = gpu->ecc;
    return gpu->ecc < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned out[2]) {
    out[0] = out[1] = gpu->used ? 100 : 0;
    return OK;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = gpu->mig > 0;
    return gpu->major >= 8 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **out) {
    if (slot >= gpu->mig) return NOT_FOUND;
    *out = &instances[gpu - gpus][slot];
    sprintf((*out)->uuid, "MIG-%d-%u", (int)(gpu - gpus), slot);
    return OK;
}
