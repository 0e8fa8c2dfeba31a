// Streams and events. Only what a wait depends on is run.
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <random>

#include "stand_in.hpp"

namespace stand_in {

struct Stream {
    int device;
    bool blocking;  // ordered with the device's null stream
    std::deque<std::pair<uint64_t, std::function<void()>>> pending;
};
using Clock = std::chrono::steady_clock;
struct Event {
    int device;
    bool timed;
    std::shared_ptr<Stream> stream;
    uint64_t number;
    std::shared_ptr<Clock::time_point> reached;
    long delay;  // the queries that it has yet to refuse
    bool overtaken;  // meanwhile, the streams that are not ordered with the null one run ahead
};

static auto& streams = *new std::map<const void*, std::shared_ptr<Stream>>;
static auto& events = *new std::map<const void*, Event>;
static uint64_t issued = 0, running = 0;
static uintptr_t handles = 1024;

static std::shared_ptr<Stream> find(hipStream_t handle) {
    if (!handle) {
        auto& null = streams[(void*)(uintptr_t)(16 + current_device())];
        return null ? null : null = std::make_shared<Stream>(Stream{current_device(), true});
    }
    if (!streams.count(handle)) fail("stream %p does not exist", handle);
    return streams[handle];
}

static Event& find(hipEvent_t handle) {
    if (!events.count(handle)) fail("event %p does not exist", handle);
    return events[handle];
}

static void run_until(Stream& stream, uint64_t last) {
    while (!stream.pending.empty() && stream.pending.front().first <= last) {
        auto [number, work] = std::move(stream.pending.front());
        stream.pending.pop_front();
        std::swap(running, number);
        work();
        running = number;
    }
}

static void follow(Stream& stream, std::shared_ptr<Stream> other, uint64_t last) {
    if (other && !other->pending.empty()) stream.pending.emplace_back(++issued, [=] { run_until(*other, last); });
}

int device_of(hipStream_t handle) { return find(handle)->device; }
uint64_t running_number() { return running ? running : issued + 1; }

uint64_t earliest_pending_number() {
    uint64_t earliest = UINT64_MAX;
    for (auto& [handle, stream] : streams)
        if (!stream->pending.empty()) earliest = std::min(earliest, stream->pending.front().first);
    return earliest;
}

void enqueue(hipStream_t handle, std::function<void()> work) {
    auto stream = find(handle);
    for (auto& [other_handle, other] : streams) {
        bool one_is_null = !handle || (uintptr_t)other_handle < 1024;
        if (other != stream && other->device == stream->device && other->blocking && stream->blocking && one_is_null)
            follow(*stream, other, issued);
    }
    stream->pending.emplace_back(++issued, std::move(work));
}

void drain(hipStream_t handle) {
    enqueue(handle, [] {});
    run_until(*find(handle), issued);
}

void drain_device(int device) {
    for (auto& [handle, stream] : streams)
        if (device == PINNED || stream->device == device) run_until(*stream, issued);
}

}  // namespace stand_in

using namespace stand_in;

hipError_t hipStreamCreateWithFlags(hipStream_t* handle, unsigned flags) {
    LOCKED;
    *handle = (hipStream_t)++handles;
    streams[*handle] = std::make_shared<Stream>(Stream{current_device(), !(flags & hipStreamNonBlocking)});
    return hipSuccess;
}
hipError_t hipStreamCreate(hipStream_t* handle) { return hipStreamCreateWithFlags(handle, 0); }
hipError_t hipStreamSynchronize(hipStream_t handle) { LOCKED; return drain(handle), hipSuccess; }
hipError_t hipStreamDestroy(hipStream_t handle) { LOCKED; return drain(handle), streams.erase(handle), hipSuccess; }
hipError_t hipDeviceSynchronize() { LOCKED; return drain_device(current_device()), hipSuccess; }

hipError_t hipEventCreateWithFlags(hipEvent_t* handle, unsigned flags) {
    LOCKED;
    events[*handle = (hipEvent_t)++handles] = {current_device(), !(flags & hipEventDisableTiming)};
    return hipSuccess;
}
hipError_t hipEventCreate(hipEvent_t* handle) { return hipEventCreateWithFlags(handle, 0); }
hipError_t hipEventDestroy(hipEvent_t handle) { LOCKED; return find(handle), events.erase(handle), hipSuccess; }

hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream) {
    LOCKED;
    Event& event = find(handle);
    if (event.device != device_of(stream))
        fail("an event of device %d was recorded on a stream of device %d", event.device, device_of(stream));
    event.reached = std::make_shared<Clock::time_point>();
    enqueue(stream, [reached = event.reached] { *reached = Clock::now(); });
    event.stream = find(stream), event.number = issued;
    static std::minstd_rand draw;
    event.delay = draw() % (setting("HIP_ON_CPU_DELAY", 8) + 1), event.overtaken = draw() % 4 == 0;
    return hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t handle) {
    LOCKED;
    if (Event& event = find(handle); event.stream) run_until(*event.stream, event.number);
    return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t handle) {
    LOCKED;
    Event& event = find(handle);
    if (!event.stream || *event.reached != Clock::time_point() || event.delay-- <= 0) return hipEventSynchronize(handle);
    for (auto& [other_handle, other] : streams)
        if (event.overtaken && !other->blocking && other != event.stream) run_until(*other, issued);
    return hipErrorNotReady;
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* data) {
    LOCKED;
    return enqueue(stream, [=] { function(data); }), hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t handle, unsigned flags) {
    LOCKED;
    follow(*find(stream), find(handle).stream, find(handle).number);
    return flags ? hipErrorInvalidValue : hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
    LOCKED;
    for (hipEvent_t handle : {start, stop}) {
        if (!find(handle).timed || !find(handle).reached) return hipErrorInvalidHandle;
        if (*find(handle).reached == Clock::time_point()) return hipErrorNotReady;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*find(stop).reached - *find(start).reached).count();
    return hipSuccess;
}
