/* The library's two entry points, the devices that it offers, and each session's provider. */
#include "provider.h"

/* Registered under this name, it offers the CPU reference and no GPU. That is slow, so it is
   another provider, which nobody gets by accident. */
#define REFERENCE_NAME "FastinferReferenceExecutionProvider"

ort_functions ort;

/* ---- Providers ---- */

static const char *factory_name(const OrtEpFactory *self) {
    return ((const factory *)self)->devices->number == FI_DEVICE_CPU ? REFERENCE_NAME
                                                                     : PROVIDER_NAME;
}

static const char *provider_name(const OrtEp *self) {
    return factory_name(&((const provider *)self)->device->factory->base);
}

static OrtStatus *create_session_stream(OrtEp *self, const OrtMemoryDevice *place,
                                        OrtSyncStreamImpl **made) {
    const provider *p = (const provider *)self;
    (void)place;
    return create_stream(p->device, p->settings.stream, made);
}

/* Where nothing was claimed, nothing was compiled. */
static OrtStatus *start_run(OrtEp *self, const OrtRunOptions *options) {
    (void)options;
    warn_of_the_rest((provider *)self);
    return NULL;
}

static void release_provider(OrtEpFactory *self, OrtEp *made) {
    factory *f = (factory *)self;
    provider *p = (provider *)made;
    if (!p) return;
    lock(&f->lock);
    if (!--p->device->sessions && p->device->gpu) fi_gpu_trim(p->device->gpu);
    unlock(&f->lock);
    free_settings(&p->settings);
    for (size_t i = 0; i < p->model_input_count; i++) free(p->model_inputs[i]);
    free(p->model_inputs);
    free(p->pending_warning);
    free(p->latest_warning);
    free(p);
}

typedef struct creation {
    factory *factory;
    const OrtHardwareDevice *const *hardware;
    size_t count;
    const OrtSessionOptions *options;
    const OrtLogger *logger;
    provider *made;
} creation;

static device *chosen_device(job *j, const creation *c) {
    for (size_t i = 0; c->count == 1 && i < c->factory->device_count; i++)
        if (c->factory->devices[i].hardware == *c->hardware) return &c->factory->devices[i];
    fail(j, ORT_INVALID_ARGUMENT, "a session runs on one device, but %d were chosen",
         (int)c->count);
}

static void set_up_provider(job *j, void *data) {
    creation *c = (creation *)data;
    device *d = chosen_device(j, c);
    provider *p = c->made = (provider *)lasting(j, 1, sizeof *p);
    p->base.ort_version_supported = ORT_API_VERSION;
    p->base.GetName = provider_name;
    p->base.GetCapability = claim_nodes;
    p->base.Compile = compile_partitions;
    p->base.ReleaseNodeComputeInfos = release_partitions;
    p->base.OnRunStart = start_run;
    p->base.CreateSyncStreamForDevice = create_session_stream;
    p->device = d;
    p->logger = c->logger;
    lock(&c->factory->lock);
    d->sessions++;
    unlock(&c->factory->lock);
    p->settings.options.device = d->number;
    read_settings(j, &p->settings, c->options, provider_name(&p->base));
    fi_error error;
    if (d->number != FI_DEVICE_CPU && !gpu_of(d, &error)) check(j, status_of(&error));
}

static OrtStatus *create_provider(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **made) {
    creation c = {(factory *)self, hardware, count, options, logger, NULL};
    OrtStatus *status = attempt(set_up_provider, &c);
    (void)metadata;
    if (status) release_provider(self, (OrtEp *)c.made);
    else *made = (OrtEp *)c.made;
    return status;
}

/* ---- Devices ---- */

typedef struct listing {
    factory *factory;
    OrtEpDevice **devices;
    size_t room, *count;
} listing;

static void release_pairs(void *pairs) { ort.ReleaseKeyValuePairs((OrtKeyValuePairs *)pairs); }

/* ONNX Runtime may find no GPU in a container, and does not know CUDA's numbers, so we name our
   own. Their memory is that which it calls "cuda". */
static void list_device(job *j, const listing *l, device *d) {
    bool is_gpu = d->number != FI_DEVICE_CPU;
    OrtKeyValuePairs *metadata = NULL;
    ort.CreateKeyValuePairs(&metadata);
    defer(j, release_pairs, metadata);
    ort.AddKeyValuePair(metadata, "device_id", is_gpu ? format(j, "%d", d->number) : "cpu");
    if (!d->hardware)
        ORT(CreateHardwareDevice, is_gpu ? OrtHardwareDeviceType_GPU : OrtHardwareDeviceType_CPU,
            is_gpu ? NVIDIA : 0, is_gpu ? (uint32_t)d->number : 0, is_gpu ? "NVIDIA" : "", metadata,
            &d->hardware);
    if (is_gpu && !d->memory)
        ORT(CreateMemoryInfo_V2, "Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA, d->number,
            OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &d->memory);
    OrtEpDevice **listed = &l->devices[*l->count];
    ORT(CreateEpDevice, &l->factory->base, d->hardware, metadata, NULL, listed);
    ++*l->count;
    if (is_gpu) ORT(EpDevice_AddAllocatorInfo, *listed, d->memory);
}

static void list_all(job *j, void *data) {
    const listing *l = (const listing *)data;
    for (size_t i = 0; i < l->factory->device_count && i < l->room; i++)
        list_device(j, l, &l->factory->devices[i]);
}

static OrtStatus *list_devices(OrtEpFactory *self, const OrtHardwareDevice *const *found,
                               size_t found_count, OrtEpDevice **devices, size_t room,
                               size_t *count) {
    listing l = {(factory *)self, devices, room, count};
    (void)found, (void)found_count;
    *count = 0;
    return attempt(list_all, &l);
}

/* ---- The factory ---- */

static const char *vendor(const OrtEpFactory *self) { return (void)self, "fastinfer"; }
static uint32_t vendor_id(const OrtEpFactory *self) { return (void)self, 0; }
static const char *version(const OrtEpFactory *self) { return (void)self, FI_VERSION; }

static void take_function(void *function, const void *table, size_t position) {
    memcpy(function, (const char *)table + position * sizeof(void *), sizeof(void *));
}

#define TAKE_FUNCTION(position, Result, name, parameters) take_function(&ort.name, table, position);

static OrtStatus *bind_functions(const OrtApiBase *base) {
    const void *table = base->GetApi(ORT_API_VERSION);
    if (!table) {
        take_function(&ort.CreateStatus, base->GetApi(1), 0);
        return ort.CreateStatus(ORT_FAIL, "fastinfer needs ONNX Runtime 1.24 or later");
    }
    if (ort.version) return NULL; /* sessions of another factory may be running */
    ORT_FUNCTIONS(TAKE_FUNCTION)
    table = ort.GetEpApi();
    ORT_EP_FUNCTIONS(TAKE_FUNCTION)
    if (!(table = ort.GetModelEditorApi()))
        return ort.CreateStatus(ORT_FAIL,
                                "fastinfer cannot work in a minimal build of ONNX Runtime");
    ORT_EDITOR_FUNCTIONS(TAKE_FUNCTION)
    char *at = (char *)base->GetVersionString();
    for (int part = 0; part < 3; part++, at += *at == '.')
        ort.version = 100 * ort.version + strtol(at, &at, 10);
    return NULL;
}

static void set_up_factory(factory *f, bool is_reference) {
    f->base.ort_version_supported = ORT_API_VERSION;
    f->base.GetName = factory_name;
    f->base.GetVendor = vendor;
    f->base.GetVendorId = vendor_id;
    f->base.GetVersion = version;
    f->base.GetSupportedDevices = list_devices;
    f->base.CreateEp = create_provider;
    f->base.ReleaseEp = release_provider;
    init_mutex(&f->lock);
    for (size_t i = 0; i < f->device_count; i++) {
        f->devices[i].factory = f;
        f->devices[i].number = is_reference ? FI_DEVICE_CPU : (int)i;
    }
    offer_devices(f);
}

EXPORTED OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base,
                                      const OrtLogger *logger, OrtEpFactory **made, size_t room,
                                      size_t *count) {
    OrtStatus *status = bind_functions(base);
    if (status) return status;
    bool is_reference = strcmp(name, REFERENCE_NAME) == 0;
    fi_error error;
    size_t device_count = is_reference ? 1 : (size_t)fi_gpu_count(&error);
    if (!device_count) return status_of(&error);
    factory *f = room ? (factory *)calloc(1, sizeof *f + device_count * sizeof(device)) : NULL;
    if (!f) return ort.CreateStatus(ORT_FAIL, "fastinfer: out of memory");
    f->logger = logger;
    f->device_count = device_count;
    set_up_factory(f, is_reference);
    *made = &f->base;
    *count = 1;
    return NULL;
}

EXPORTED OrtStatus *ReleaseEpFactory(OrtEpFactory *made) {
    factory *f = (factory *)made;
    for (device *d = f->devices; d < f->devices + f->device_count; d++) {
        fi_gpu_close(d->gpu);
        ort.ReleaseMemoryInfo(d->memory);
        ort.ReleaseHardwareDevice(d->hardware);
    }
    destroy_mutex(&f->lock);
    free(f);
    return NULL;
}
