// The card, its memory and the event log.

#include "emulator.h"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace emulator {
namespace {

const size_t PAGE = 4096;
const size_t LARGEST_COPY = 16 << 20;
const size_t PINNED_WINDOW = 64 << 20;

struct Mapping {
    size_t bytes;
    Memory kind;
};

struct State {
    std::mutex mutex;
    std::map<const char*, Mapping> mappings;
    size_t used_bytes = 0;
    bool may_overcommit = false;
    std::atomic<bool> is_logging{false};
    std::string log;
};

// It is never destroyed, since torch calls the stub both before main() and after it.
State& state() {
    static State* state = new State;
    return *state;
}

Card card_from_environment() {
    Card h100{"NVIDIA H100 80GB HBM3 (emulated)", 9, 132, 227 << 10, 50 << 20, 81079ul << 20};
    Card a100{"NVIDIA A100-SXM4-80GB (emulated)", 8, 108, 163 << 10, 40 << 20, 81050ul << 20};
    const char* name = getenv("BYTELATENT_EMULATED_GPU");
    Card card = name && !strcmp(name, "A100") ? a100 : h100;
    if (const char* bytes = getenv("BYTELATENT_EMULATED_BYTES")) {
        card.memory_bytes = strtoull(bytes, nullptr, 10);
    }
    return card;
}

// The host does write pinned memory, as when it zeroes offloaded moments. So that a large buffer
// fits on a login node, all of its parts are the same few pages.
void fold_onto_one_window(char* start, size_t bytes) {
    int window = memfd_create("pinned", MFD_CLOEXEC);
    if (window < 0) return;
    if (ftruncate(window, PINNED_WINDOW) == 0) {
        for (size_t at = 0; at < bytes; at += PINNED_WINDOW) {
            size_t length = std::min(PINNED_WINDOW, bytes - at);
            mmap(start + at, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, window, 0);
        }
    }
    close(window);
}

}  // namespace

thread_local int current_device = 0;

const Card& card() {
    static const Card card = card_from_environment();
    return card;
}

int visible_cards() {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 0 : 1;
}

int attribute(int number) {
    switch (number) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
            return card().major;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return card().multiprocessors;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
            return card().l2_bytes;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
            return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
            return card().shared_bytes_per_block;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
            return card().shared_bytes_per_block + 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
            return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
            return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
            return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
            return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
            return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
            return 65535;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
            return 32;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
            return 1980000;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
            return 2619000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
            return 5120;
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
            return 1;
        case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
            return card().major >= 9;
        default:
            return 0;
    }
}

void* map(size_t bytes, Memory kind) {
    bytes = std::max<size_t>(bytes, 1);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    if (kind == Memory::pinned && bytes > PINNED_WINDOW) {
        fold_onto_one_window((char*)start, bytes);
    }
    std::lock_guard<std::mutex> lock(state().mutex);
    state().mappings[(char*)start] = {bytes, kind};
    return start;
}

size_t unmap(void* address) {
    std::lock_guard<std::mutex> lock(state().mutex);
    auto found = state().mappings.find((char*)address);
    if (found == state().mappings.end()) return 0;
    size_t bytes = found->second.bytes;
    state().mappings.erase(found);
    munmap(address, bytes);
    return bytes;
}

Memory memory_at(const void* address) {
    std::lock_guard<std::mutex> lock(state().mutex);
    auto after = state().mappings.upper_bound((const char*)address);
    if (after == state().mappings.begin()) return Memory::pageable;
    auto [start, mapping] = *std::prev(after);
    return (const char*)address < start + mapping.bytes ? mapping.kind : Memory::pageable;
}

bool take(size_t bytes) {
    std::lock_guard<std::mutex> lock(state().mutex);
    bool fits = state().used_bytes + bytes <= card().memory_bytes;
    if (!fits && !state().may_overcommit) return false;
    state().used_bytes += bytes;
    return true;
}

void give_back(size_t bytes) {
    std::lock_guard<std::mutex> lock(state().mutex);
    state().used_bytes -= bytes;
}

size_t free_bytes() {
    std::lock_guard<std::mutex> lock(state().mutex);
    return card().memory_bytes - std::min(state().used_bytes, card().memory_bytes);
}

bool is_small(size_t bytes) { return bytes <= LARGEST_COPY; }

// A page takes real memory once it is written, but not when it is read. Most of what is copied or
// set is zeros onto zeros, so these two write only what would change.

void copy(void* to, const void* from, size_t bytes) {
    if (!is_small(bytes)) return;
    for (size_t at = 0; at < bytes; at += PAGE) {
        char* target = (char*)to + at;
        const char* source = (const char*)from + at;
        size_t length = std::min(PAGE, bytes - at);
        if (memcmp(target, source, length)) memmove(target, source, length);
    }
}

void fill(void* to, int byte, size_t bytes) {
    if (!is_small(bytes)) return;
    char page[PAGE];
    memset(page, byte, PAGE);
    for (size_t at = 0; at < bytes; at += PAGE) {
        copy((char*)to + at, page, std::min(PAGE, bytes - at));
    }
}

void note(const char* kind, const char* name, uint64_t amount) {
    if (!state().is_logging) return;
    std::lock_guard<std::mutex> lock(state().mutex);
    state().log += std::string(kind) + '\t' + name + '\t' + std::to_string(amount) + '\n';
}

uintptr_t next_handle() {
    static std::atomic<uintptr_t> last{0x1000};
    return last += 16;
}

}  // namespace emulator

// What events.py calls.
extern "C" {

void emulator_set_logging(int is_on) { emulator::state().is_logging = is_on; }

// Empties the log. The text is valid until this thread calls again.
const char* emulator_take_log() {
    static thread_local std::string taken;
    std::lock_guard<std::mutex> lock(emulator::state().mutex);
    taken.swap(emulator::state().log);
    emulator::state().log.clear();
    return taken.c_str();
}

void emulator_allow_overcommit() { emulator::state().may_overcommit = true; }

}  // extern "C"
