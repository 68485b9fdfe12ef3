// A stand-in for libamdhip64 that runs kernels on the emulator. It is compiled against AMD's header, so it holds the
// back end to the real signatures, numbers and struct layouts.
//
// It is as unforgiving as a runtime may be. Work runs only once something waits for it, new memory is poisoned, an
// error stays until it is read, and a call that a capture forbids ends that capture.
//
// STAND_IN_GPUS     The GPUs' architectures as the runtime spells them, with spaces between.
// STAND_IN_BROKEN   A kernel whose settings have this text does nothing.
#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

// bridge.rs
extern "C" void* emulator_load(const char* const* program, size_t count, const char* entry, size_t threads,
                               size_t shared_bytes);
extern "C" bool emulator_launch(void* function, size_t blocks, const void* params);

using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;

struct ihipGraph {
    std::vector<Work> work;
    unsigned long long id;
    bool is_invalid = false;
};

struct hipGraphExec : ihipGraph {};

struct ihipStream_t {
    int device;
    std::deque<Work> queued = {};
    size_t done = 0;
    ihipGraph* capture = nullptr;

    void run_until(size_t count) {
        while (done < count && !queued.empty()) {
            const Work work = std::move(queued.front());
            queued.pop_front();
            done++;
            work();
        }
    }

    void push(const Work& work) { capture ? capture->work.push_back(work) : queued.push_back(work); }
};

struct ihipEvent_t {
    int device;
    bool is_timed;
    hipStream_t stream = nullptr;
    size_t position = 0;
    std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

struct ihipModule_t {
    int device;
    std::vector<const char*> program = {};

    size_t setting(const std::string& name) const {
        const std::string start = "#define " + name + " ";
        const char* line = std::strstr(program[1], start.c_str());
        return line ? std::atol(line + start.size()) : 0;
    }
};

struct ihipModuleSymbol_t {
    hipModule_t module;
    std::string entry;
    void* function = nullptr;
};

namespace {

constexpr size_t MEMORY_BYTES = 512 << 20;

struct Block {
    size_t bytes;
    int device;
};

struct Runtime {
    std::vector<std::string> architectures;
    // The first are each GPU's default stream. None is ever deleted, since events refer to them.
    std::deque<ihipStream_t> streams;
    std::map<const char*, Block> blocks;
    std::recursive_mutex mutex;
    std::vector<hipStream_t> capturing;
    bool has_faulted = false;

    Runtime() {
        const char* names = std::getenv("STAND_IN_GPUS");
        std::istringstream words(names ? names : "");
        for (std::string name; words >> name;) {
            streams.push_back({int(architectures.size())});
            architectures.push_back(name);
        }
    }

    const Block* block_at(const void* pointer, size_t bytes = 1) const {
        const char* start = static_cast<const char*>(pointer);
        auto found = blocks.upper_bound(start);
        if (found == blocks.begin()) return nullptr;
        found--;
        return start + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
    }

    size_t free_bytes(int device) const {
        size_t bytes = MEMORY_BYTES;
        for (const auto& [start, block] : blocks) bytes -= block.device == device ? block.bytes : 0;
        return bytes;
    }

    void finish(int device) {
        for (ihipStream_t& stream : streams) {
            if (stream.device == device) stream.run_until(SIZE_MAX);
        }
    }
};

Runtime& runtime = *new Runtime;
thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

// The per-thread streams share the default stream's queue, which orders them more than it must.
hipStream_t resolve(hipStream_t stream) {
    return stream == nullptr || stream == hipStreamPerThread ? &runtime.streams[current_device] : stream;
}

bool ends_a_capture() {
    if (capture_mode == hipStreamCaptureModeRelaxed) return false;
    for (hipStream_t stream : runtime.capturing) stream->capture->is_invalid = true;
    return !runtime.capturing.empty();
}

bool is_device(int device) { return device >= 0 && device < int(runtime.architectures.size()); }

}  // namespace

#define REQUIRE(condition, error) \
    if (!(condition)) return last_error = error

#define ENTER                                  \
    const std::lock_guard lock(runtime.mutex); \
    REQUIRE(!runtime.architectures.empty(), hipErrorNoDevice)

// ---- Devices

hipError_t hipRuntimeGetVersion(int* version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

const char* hipGetErrorString(hipError_t) { return "the stand-in refused"; }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
    ENTER;
    *count = runtime.architectures.size();
    return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
    *device = current_device;
    return hipSuccess;
}

hipError_t hipSetDevice(int device) {
    REQUIRE(is_device(device), hipErrorInvalidDevice);
    current_device = device;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
    static const std::map<hipDeviceAttribute_t, int> values = {
        {hipDeviceAttributeClockRate, 1234000},
        {hipDeviceAttributeL2CacheSize, 3 << 20},
        {hipDeviceAttributeMemoryBusWidth, 128},
        {hipDeviceAttributeMemoryClockRate, 1000000},
        {hipDeviceAttributeMaxSharedMemoryPerBlock, 64 << 10},
        {hipDeviceAttributeMultiprocessorCount, 3},
    };
    REQUIRE(is_device(device) && values.contains(attribute), hipErrorInvalidValue);
    *value = values.at(attribute);
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
    static_assert(sizeof(hipDeviceProp_t) == 1472, "as DeviceProperties in sys.rs");
    REQUIRE(is_device(device), hipErrorInvalidDevice);
    *properties = {};
    std::strcpy(properties->name, "Stand-in");
    std::strcpy(properties->gcnArchName, runtime.architectures[device].c_str());
    return hipSuccess;
}

hipError_t hipDeviceSynchronize() {
    ENTER;
    REQUIRE(!ends_a_capture(), hipErrorStreamCaptureUnsupported);
    runtime.finish(current_device);
    REQUIRE(!runtime.has_faulted, hipErrorLaunchFailure);
    return hipSuccess;
}

// ---- Memory

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
    ENTER;
    *free = runtime.free_bytes(current_device);
    *total = MEMORY_BYTES;
    return hipSuccess;
}

hipError_t hipMalloc(void** pointer, size_t bytes) {
    ENTER;
    REQUIRE(!ends_a_capture(), hipErrorStreamCaptureUnsupported);
    REQUIRE(bytes <= runtime.free_bytes(current_device), hipErrorOutOfMemory);
    REQUIRE(posix_memalign(pointer, 256, bytes) == 0, hipErrorOutOfMemory);
    std::memset(*pointer, 0xff, bytes);
    runtime.blocks[static_cast<char*>(*pointer)] = {bytes, current_device};
    return hipSuccess;
}

hipError_t hipFree(void* pointer) {
    ENTER;
    REQUIRE(!ends_a_capture(), hipErrorStreamCaptureUnsupported);
    const auto found = runtime.blocks.find(static_cast<char*>(pointer));
    REQUIRE(found != runtime.blocks.end(), hipErrorInvalidValue);
    runtime.finish(found->second.device);
    runtime.blocks.erase(found);
    std::free(pointer);
    return hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* pointer) {
    static_assert(sizeof(hipPointerAttribute_t) == 32, "as PointerAttributes in sys.rs");
    ENTER;
    const Block* block = runtime.block_at(pointer);
    *attributes = {};
    attributes->type = block ? hipMemoryTypeDevice : hipMemoryTypeUnregistered;
    attributes->device = block ? block->device : hipInvalidDeviceId;
    return hipSuccess;
}

// Pageable memory is read or written before the call returns.
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    ENTER;
    REQUIRE(kind == hipMemcpyDefault, hipErrorInvalidMemcpyDirection);
    stream = resolve(stream);
    if (runtime.block_at(from, bytes)) {
        stream->push([=] { std::memcpy(to, from, bytes); });
    } else {
        stream->push([=, staged = std::string(static_cast<const char*>(from), bytes)] {
            std::memcpy(to, staged.data(), bytes);
        });
    }
    if (!runtime.block_at(to, bytes)) stream->run_until(SIZE_MAX);
    return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
    ENTER;
    REQUIRE(runtime.block_at(to, bytes), hipErrorInvalidValue);
    resolve(stream)->push([=] { std::memset(to, value, bytes); });
    return hipSuccess;
}

// ---- Streams and events

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    ENTER;
    REQUIRE(flags == hipStreamNonBlocking, hipErrorNotSupported);
    *stream = &runtime.streams.emplace_back(current_device);
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    REQUIRE(stream != nullptr, hipErrorInvalidHandle);
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    ENTER;
    REQUIRE(!ends_a_capture() && !resolve(stream)->capture, hipErrorStreamCaptureUnsupported);
    resolve(stream)->run_until(SIZE_MAX);
    REQUIRE(!runtime.has_faulted, hipErrorLaunchFailure);
    return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    REQUIRE(flags == hipEventDefault || flags == hipEventDisableTiming, hipErrorInvalidValue);
    *event = new ihipEvent_t{current_device, flags == hipEventDefault};
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    ENTER;
    stream = resolve(stream);
    REQUIRE(event->device == stream->device, hipErrorInvalidHandle);
    REQUIRE(!stream->capture, hipErrorStreamCaptureUnsupported);
    stream->push([time = event->time] { *time = Clock::now(); });
    event->stream = stream;
    event->position = stream->done + stream->queued.size();
    return hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
    ENTER;
    REQUIRE(!resolve(stream)->capture && !event->stream->capture, hipErrorStreamCaptureIsolation);
    resolve(stream)->push([awaited = *event] { awaited.stream->run_until(awaited.position); });
    return hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
    ENTER;
    REQUIRE(start->is_timed && stop->is_timed, hipErrorInvalidHandle);
    REQUIRE(stop->stream->done >= stop->position, hipErrorNotReady);
    *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count();
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    delete event;
    return hipSuccess;
}

// ---- Graphs

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
    static unsigned long long captures = 0;
    ENTER;
    REQUIRE(stream != nullptr && !resolve(stream)->capture, hipErrorStreamCaptureUnsupported);
    resolve(stream)->capture = new ihipGraph{{}, ++captures};
    runtime.capturing.push_back(resolve(stream));
    return hipSuccess;
}

hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
    ENTER;
    const ihipGraph* capture = resolve(stream)->capture;
    *status = capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    *id = capture ? capture->id : 0;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
    ENTER;
    std::erase(runtime.capturing, resolve(stream));
    std::unique_ptr<ihipGraph> captured(std::exchange(resolve(stream)->capture, nullptr));
    REQUIRE(captured && !captured->is_invalid, hipErrorStreamCaptureInvalidated);
    *graph = captured.release();
    return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long) {
    *executable = new hipGraphExec{*graph};
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    ENTER;
    for (const Work& work : executable->work) resolve(stream)->push(work);
    return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    delete graph;
    return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    delete executable;
    return hipSuccess;
}

// ---- Kernels

// The module keeps pointers into the image, which hiprtc.cpp describes.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    const char* string = static_cast<const char*>(image);
    const std::string& architecture = runtime.architectures[current_device];
    REQUIRE(architecture.substr(0, architecture.find(':')) == string, hipErrorNoBinaryForGpu);
    *module = new ihipModule_t{current_device};
    for (; *string; string += std::strlen(string) + 1) (*module)->program.push_back(string);
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* entry) {
    *function = new ihipModuleSymbol_t{module, entry};
    (*function)->function = emulator_load(module->program.data(), module->program.size(), (*function)->entry.c_str(),
                                          module->setting("THREADS"), module->setting("SHARED_BYTES"));
    REQUIRE((*function)->function, hipErrorNotFound);
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** params, void** extra) {
    ENTER;
    const ihipModule_t& module = *function->module;
    REQUIRE(module.device == resolve(stream)->device, hipErrorInvalidHandle);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !extra, hipErrorInvalidValue);
    REQUIRE(threads == module.setting("THREADS") && shared_bytes == module.setting("SHARED_BYTES"),
            hipErrorInvalidConfiguration);
    const char* broken = std::getenv("STAND_IN_BROKEN");
    if (broken && std::strstr(module.program[1], broken)) return hipSuccess;
    const std::string argument(static_cast<const char*>(params[0]), module.setting("PARAMS_BYTES"));
    resolve(stream)->push(
        [=] { runtime.has_faulted |= !emulator_launch(function->function, blocks, argument.data()); });
    return hipSuccess;
}
