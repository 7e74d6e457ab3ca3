// What the parts of the stub share: the card that it poses as, its memory, and the event log.
//
// The stub takes the place of NVIDIA's libraries under a CUDA build of torch. It defines only the
// functions whose results torch reads. building.py adds the others, which just report success.

#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// ---------------------------------------------------------------------------------- the card

struct Card {
    const char* name;
    int major;  // The compute capability is major.0.
    int multiprocessors;
    int shared_bytes_per_block;
    int l2_bytes;
    size_t memory_bytes;
};

const Card& card();
int visible_cards();

// The runtime and the driver number their attributes alike.
int attribute(int number);

extern thread_local int current_device;

// ------------------------------------------------------------------------------------ memory

// The values are those of cudaMemoryType.
enum class Memory { pageable = 0, pinned = 1, device = 2 };

// Maps host memory that takes no room until it is written, which kernels never do.
void* map(size_t bytes, Memory kind);
// Returns the size of what was mapped.
size_t unmap(void* address);
Memory memory_at(const void* address);

// Counts bytes toward the card's memory. False means that they do not fit.
bool take(size_t bytes);
void give_back(size_t bytes);
size_t free_bytes();

// Copies and fills leave out large amounts, such as weights, which would use up the host's memory.
// What steers the host's code (ids, counts, offsets) is small.
bool is_small(size_t bytes);
void copy(void* to, const void* from, size_t bytes);
void fill(void* to, int byte, size_t bytes);

// ------------------------------------------------------------------------------------ events

// Logs one event, if the log is on. `amount` is FLOPs for a matmul, and bytes for all else.
void note(const char* kind, const char* name, uint64_t amount = 0);

// Gives a stream, an event or a library's handle a value that is its own and is not null.
uintptr_t next_handle();

template <class Handle>
int create(Handle* handle) {
    *handle = (Handle)next_handle();
    return 0;
}

}  // namespace emulator
