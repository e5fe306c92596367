/*
 * A stand-in for KubeVirt's virt-launcher. Its devices are named by its variables, or by the
 * metadata files of the claims in its arguments. It takes them as QEMU would: it finds each one's
 * IOMMU group in sysfs, opens the group and asks whether it is viable.
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <linux/vfio.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SYS "/run/gpusim/sys" /* the simulated one */
#define MAX_GROUPS 256
#define METADATA "/var/run/kubernetes.io/dra-device-attributes"
#define METADATA_VERSION "metadata.resource.k8s.io/v1alpha1"

static int groups[MAX_GROUPS], group_count;

static void fail(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    fputs("VM FAILED: ", stdout);
    vprintf(format, rest);
    putchar('\n');
    exit(1);
}

static int open_node(const char *path) {
    int fd = open(path, O_RDWR);
    if (fd < 0) fail("%s: %s", path, strerror(errno));
    return fd;
}

/* Returns the bus whose devices a variable lists, or NULL if it is not KubeVirt's. */
static const char *bus_of(const char *variable) {
    if (strstr(variable, "PCI_RESOURCE_") == variable) return "pci";
    return strstr(variable, "MDEV_PCI_RESOURCE_") == variable ? "mdev" : NULL;
}

static void note_group(const char *bus, const char *device) {
    char link[PATH_MAX], target[PATH_MAX] = {0};
    snprintf(link, sizeof link, SYS "/bus/%s/devices/%s/iommu_group", bus, device);
    if (readlink(link, target, sizeof target - 1) < 0) fail("%s has no IOMMU group", device);
    int group = atoi(basename(target));
    for (int index = 0; index < group_count; index++)
        if (groups[index] == group) return; /* A group opens only once. */
    if (group_count == MAX_GROUPS) fail("too many devices");
    groups[group_count++] = group;
}

/* Returns the string that follows the first `key` in JSON, also from inside {"string": ...}. */
static char *string_after(const char *json, const char *key) {
    char *value;
    const char *rest = strstr(json, key);
    if (!rest) return NULL;
    rest += strlen(key);
    if (sscanf(rest, " : { \"string\" : \"%m[^\"]", &value) == 1) return value;
    return sscanf(rest, " : \"%m[^\"]", &value) == 1 ? value : NULL;
}

/* Reads a request's metadata file by the rules of KubeVirt 1.9. */
static void note_claim(const char *argument, FILE *report) {
    const char *folder = strstr(argument, "claim=") == argument      ? "resourceclaims"
                         : strstr(argument, "template=") == argument ? "resourceclaimtemplates"
                                                                     : NULL;
    if (!folder || !strchr(argument, '/'))
        fail("an argument is hold, claim=NAME/REQUEST or template=NAME/REQUEST");
    char pattern[PATH_MAX], json[1 << 16] = {0};
    snprintf(pattern, sizeof pattern, METADATA "/%s/%s/*-metadata.json", folder,
             strchr(argument, '=') + 1);
    glob_t files = {0};
    if (glob(pattern, 0, NULL, &files) || files.gl_pathc != 1)
        fail("%zu files match %s", files.gl_pathc, pattern);
    const char *path = files.gl_pathv[0];
    int fd = open(path, O_RDONLY);
    if (fd < 0 || read(fd, json, sizeof json - 1) < 0) fail("%s: %s", path, strerror(errno));
    const char *version = string_after(json, "\"apiVersion\"");
    if (!version || strcmp(version, METADATA_VERSION)) fail("%s is not of " METADATA_VERSION, path);
    int devices = 0;
    for (const char *rest = json; (rest = strstr(rest, "\"driver\":")); rest++) devices++;
    if (devices != 1) fail("%s has %d devices for its request", path, devices);
    /* A mediated device has its parent's PCI address too, so its UUID is tried first. */
    const char *uuid = string_after(json, "\"mdevUUID\"");
    const char *address = uuid ? uuid : string_after(json, "\"resource.kubernetes.io/pciBusID\"");
    if (!address) fail("%s has no mdevUUID or pciBusID", path);
    note_group(uuid ? "mdev" : "pci", address);
    fprintf(report, " %s=%s", argument, address);
}

static void take_group(int group, FILE *report) {
    char path[32];
    snprintf(path, sizeof path, "/dev/vfio/%d", group);
    struct vfio_group_status status = {.argsz = sizeof status};
    if (ioctl(open_node(path), VFIO_GROUP_GET_STATUS, &status))
        fail("%s: %s", path, strerror(errno));
    if (!(status.flags & VFIO_GROUP_FLAGS_VIABLE)) fail("%s: the group is not viable", path);
    fprintf(report, " %s", path);
}

static void try_iommufd(FILE *report) {
    glob_t given;
    if (glob("{/dev/iommu,/dev/vfio/devices/*}", GLOB_BRACE, NULL, &given)) return;
    for (char **path = given.gl_pathv; *path; path++) {
        close(open_node(*path));
        fprintf(report, " %s", *path);
    }
}

int main(int argc, char **argv) {
    /* A container's first process gets only the signals that it blocks or handles. */
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);

    char *line;
    size_t length;
    FILE *report = open_memstream(&line, &length);
    int hold = 0;
    for (int index = 1; index < argc; index++) {
        if (strcmp(argv[index], "hold")) note_claim(argv[index], report);
        else hold = 1;
    }
    for (char **variable = environ; *variable; variable++) {
        const char *bus = bus_of(*variable);
        if (!bus) continue;
        fprintf(report, " %s", *variable);
        char *devices = strdup(strchr(*variable, '=') + 1);
        for (char *device = strtok(devices, ","); device; device = strtok(NULL, ","))
            note_group(bus, device);
    }
    if (!group_count) fail("no PCI_RESOURCE_* or MDEV_PCI_RESOURCE_* variable names a device");
    if (ioctl(open_node("/dev/vfio/vfio"), VFIO_GET_API_VERSION) != VFIO_API_VERSION)
        fail("/dev/vfio/vfio speaks another version of VFIO");
    fputs(" through /dev/vfio/vfio", report);
    for (int index = 0; index < group_count; index++) take_group(groups[index], report);
    try_iommufd(report);
    fclose(report);
    printf("VM started with%s\n", line);
    fflush(stdout);
    if (hold) sigwait(&stop, &(int){0});
    return 0;
}
