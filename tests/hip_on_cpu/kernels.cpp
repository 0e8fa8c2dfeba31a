// Modules and launches. A thread block is a set of fibers, and g++ reports each of a kernel's memory accesses here.
#include <dlfcn.h>
#include <link.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <map>
#include <vector>

#include "stand_in.hpp"

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
char* hip_on_cpu_shared;
}

namespace stand_in {

struct Range {
    uintptr_t start = 0, end = 0;
    bool holds(uintptr_t address, size_t size = 1) const { return address >= start && address + size <= end; }
};
using Entry = void (*)(const char* arguments, size_t size);
struct Module;
struct Function {
    Module* module;
    Entry entry;
};
struct Module {
    void* library;
    int device;
    bool has_barriers;
    Range image;
    std::list<Function> functions;
};
struct Launch {
    Function* function;
    dim3 grid, block;
    size_t shared_bytes;
    std::vector<char> arguments;
};
struct Fiber {
    ucontext_t context;
    bool done;
};

constexpr size_t STACK_BYTES = 1 << 17, MOST_THREADS = 1024, MOST_SHARED_BYTES = 65536;
static auto& modules = *new std::list<Module>;
static auto& variable_names = *new std::map<const void*, std::string>;
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES], shared[MOST_SHARED_BYTES];
static Fiber fibers[MOST_THREADS], *fiber;
static ucontext_t scheduler;
static const Launch* launch;
static const Allocation* last_used;

static dim3 position(size_t number, dim3 extents) {
    return {unsigned(number % extents.x), unsigned(number / extents.x % extents.y), unsigned(number / extents.x / extents.y)};
}

// Without barriers, one fiber plays all threads in turn, which is much quicker.
static void play() {
    do launch->function->entry(launch->arguments.data(), launch->arguments.size());
    while (!launch->function->module->has_barriers &&
           (threadIdx = position(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z) + 1, blockDim)).z < blockDim.z);
    fiber->done = true;
}

static void run_block() {
    size_t count = launch->function->module->has_barriers ? blockDim.x * blockDim.y * blockDim.z : 1;
    memset(shared, 0xFF, sizeof shared);
    for (size_t number = 0; number < count; number++) {
        ucontext_t& context = fibers[number].context;
        getcontext(&context);
        context.uc_stack = {stacks[number], 0, STACK_BYTES}, context.uc_link = &scheduler;
        makecontext(&context, play, 0);
        fibers[number].done = false;
    }
    for (size_t left = count; left;)
        for (size_t number = 0; number < count; number++)
            if (!(fiber = &fibers[number])->done) {
                threadIdx = position(number, blockDim);
                swapcontext(&scheduler, &fiber->context);
                left -= fiber->done;
            }
}

static void run(const Launch& what) {
    launch = &what, last_used = nullptr, gridDim = what.grid, blockDim = what.block, hip_on_cpu_shared = shared;
    let_this_process_touch_devices(true);
    for (size_t number = 0; number < size_t(gridDim.x) * gridDim.y * gridDim.z; number++) {
        blockIdx = position(number, gridDim);
        run_block();
    }
    let_this_process_touch_devices(false);
}

static const Module& module_of(uintptr_t code) {
    if (launch->function->module->image.holds(code)) return *launch->function->module;
    for (const Module& module : modules)
        if (module.image.holds(code)) return module;
    fail("a kernel called code that is not loaded");
}

template <class T>
static bool within(const T& object, uintptr_t address) { return address - (uintptr_t)&object < sizeof object; }

static void check(uintptr_t address, size_t size, size_t alignment, bool writing, void* code) {
    if (within(stacks, address)) return;
    int device = launch->function->module->device;
    const Module& module = module_of((uintptr_t)code);
    if (module.device != device) fail("a kernel on device %d called code of device %d", device, module.device);
    if (within(shared, address)) {
        // rocFFT reads past the end for lines that it then drops, which AMD's hardware allows. Here that gives NaN.
        if (writing && address + size > (uintptr_t)shared + launch->shared_bytes) fail("a kernel went out of bounds in shared memory");
        return;
    }
    if (!last_used || address - last_used->start >= last_used->size) {
        bool built_in = within(threadIdx, address) || within(blockIdx, address) || within(blockDim, address) ||
                        within(gridDim, address) || within(hip_on_cpu_shared, address);
        if (built_in || module.image.holds(address, size)) return;
        if (!(last_used = allocation_at(address)))
            fail(IS_DEVICE(address) ? "a kernel went out of bounds at %#lx" : "a kernel used the host pointer %#lx", address);
        if (last_used->device != PINNED && !reaches(device, last_used->device))
            fail("a kernel on device %d used memory of device %d", device, last_used->device);
    }
    if (address + size > last_used->start + last_used->size) fail("a kernel went out of bounds at %#lx", address);
    if (address % alignment) fail("a kernel made a misaligned access at %#lx", address);
    if (writing) note_write(address, size);
}

static Range image_of(void* library) {
    link_map* map;
    dlinfo(library, RTLD_DI_LINKMAP, &map);
    auto header = (const ElfW(Ehdr)*)map->l_addr;
    Range image{map->l_addr, 0};
    for (int number = 0; number < header->e_phnum; number++) {
        auto& segment = ((const ElfW(Phdr)*)(map->l_addr + header->e_phoff))[number];
        if (segment.p_type == PT_LOAD) image.end = map->l_addr + segment.p_vaddr + segment.p_memsz;
    }
    return image;
}

template <class T>
struct Pair { T x, y; };
template <class T>
static T plain_load(T* buffer, size_t offset, void*, void*) { return buffer[offset]; }
template <class T>
static void plain_store(T* buffer, size_t offset, T value, void*, void*) { buffer[offset] = value; }

}  // namespace stand_in

using namespace stand_in;

#define CHECKS(size) \
    void __asan_load##size##_noabort(uintptr_t at) { check(at, size, size > 8 ? 8 : size, false, __builtin_return_address(0)); } \
    void __asan_store##size##_noabort(uintptr_t at) { check(at, size, size > 8 ? 8 : size, true, __builtin_return_address(0)); }

extern "C" {
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t at, size_t size) { check(at, size, 1, false, __builtin_return_address(0)); }
void __asan_storeN_noabort(uintptr_t at, size_t size) { check(at, size, 1, true, __builtin_return_address(0)); }
void __asan_handle_no_return() {}
void __syncthreads() { swapcontext(&fiber->context, &scheduler); }
void hip_on_cpu_fail(const char* why) { fail("%s", why); }

// A stock librocfft registers its default callbacks, which are AMD code, under these names.
void** __hipRegisterFatBinary(const void*) { return (void**)&variable_names; }
void __hipUnregisterFatBinary(void**) {}
void __hipRegisterVar(void**, void* variable, char*, char* name, int, size_t, int, int) { variable_names[variable] = name; }
}

hipError_t hipMemcpyFromSymbol(void* to, const void* symbol, size_t size, size_t offset, hipMemcpyKind) {
    LOCKED;
    if (!variable_names.count(symbol)) return memcpy(to, (const char*)symbol + offset, size), hipSuccess;
    auto says = [&](const char* word) { return variable_names[symbol].find(word) != std::string::npos; };
    auto plain = [&](auto element) { return says("load") ? (void*)plain_load<decltype(element)> : (void*)plain_store<decltype(element)>; };
    if (!says("cb_default") || says("half")) return hipErrorInvalidSymbol;
    if (says("complex")) *(void**)to = says("double") ? plain(Pair<double>()) : plain(Pair<float>());
    else *(void**)to = says("double") ? plain(0.0) : plain(0.0f);
    return hipSuccess;
}

// Each load is a private copy, so that an address tells which device's code it is.
hipError_t hipModuleLoadData(hipModule_t* handle, const void* code) {
    LOCKED;
    auto header = (const ElfW(Ehdr)*)code;
    if (memcmp(code, ELFMAG, SELFMAG)) return hipErrorInvalidImage;
    std::string_view bytes((const char*)code, header->e_shoff + header->e_shnum * header->e_shentsize);
    static int loads = 0;
    auto path = std::filesystem::path(BUILD_FOLDER) / ("module-" + std::to_string(getpid()) + "-" + std::to_string(++loads));
    std::ofstream(path) << bytes;
    void* library = dlopen(path.c_str(), RTLD_NOW);
    std::filesystem::remove(path);
    if (!library) fail("%s", dlerror());
    modules.push_back({library, current_device(), bytes.find("__syncthreads") != bytes.npos, image_of(library)});
    return *handle = (hipModule_t)&modules.back(), hipSuccess;
}

// For the double of rocFFT, which links a JIT callback by its name.
extern "C" void* hip_on_cpu_device_function(Module* module, const char* name) { return dlsym(module->library, name); }
extern "C" int hip_on_cpu_live_modules() { LOCKED; return modules.size(); }

hipError_t hipModuleUnload(hipModule_t handle) {
    LOCKED;
    drain_device(((Module*)handle)->device);
    dlclose(((Module*)handle)->library);
    modules.remove_if([=](const Module& module) { return &module == (Module*)handle; });
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t handle, const char* name) {
    LOCKED;
    auto module = (Module*)handle;
    auto entry = (Entry)dlsym(module->library, ("enter_" + std::string(name)).c_str());
    if (!entry) return hipErrorNotFound;
    return *function = (hipFunction_t)&module->functions.emplace_back(Function{module, entry}), hipSuccess;
}

// The variable's first value, copied to device memory that goes uncounted.
hipError_t hipModuleGetGlobal(hipDeviceptr_t* pointer, size_t* size, hipModule_t handle, const char* name) {
    LOCKED;
    void* variable = dlsym(((Module*)handle)->library, name);
    if (!variable) return hipErrorNotFound;
    Dl_info details;
    ElfW(Sym)* symbol;
    dladdr1(variable, &details, (void**)&symbol, RTLD_DL_SYMENT);
    if (hipError_t status = hipMalloc(pointer, *size = symbol->st_size)) return status;
    const_cast<Allocation*>(allocation_at((uintptr_t)*pointer))->exported = true;
    return memcpy(ALIAS(*pointer), variable, *size), hipSuccess;
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int, size_t) {
    return *blocks = 4, hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                                 unsigned z, unsigned shared_bytes, hipStream_t stream, void** parameters, void** extra) {
    LOCKED;
    auto function = (Function*)handle;
    for (int device : {current_device(), device_of(stream)})
        if (device != function->module->device) fail("code of device %d was launched on device %d", function->module->device, device);
    if (parameters || !extra || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
        extra[4] != HIP_LAUNCH_PARAM_END)
        fail("a kernel's arguments must come as one buffer");
    size_t threads = size_t(x) * y * z;
    if (!grid_x || !grid_y || !grid_z || !threads || threads > MOST_THREADS || shared_bytes > MOST_SHARED_BYTES ||
        size_t(grid_x) * x > UINT32_MAX || *(size_t*)extra[3] > 4096)
        return hipErrorInvalidValue;
    std::vector<char> arguments((char*)extra[1], (char*)extra[1] + *(size_t*)extra[3]);
    enqueue(stream, [what = Launch{function, {grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, arguments}] { run(what); });
    return hipSuccess;
}
