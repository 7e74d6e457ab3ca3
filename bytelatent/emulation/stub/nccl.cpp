// NCCL for one rank whose peers are absent. Each peer acts as its mirror image: it holds what this
// rank holds, and sends back what it is sent. A reduction leaves this rank's values as they are.

#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

struct Communicator {
    int rank, size;
};

struct UniqueId {
    char bytes[128];
};

struct Message {
    void* data;
    size_t bytes;
    int peer;
};

// What has been posted since the outermost ncclGroupStart.
thread_local int group_depth = 0;
thread_local std::vector<Message> sends, receives;

size_t bytes_of(size_t count, int type) {
    // In the order of ncclDataType_t: six integers, fp16, fp32, fp64, bf16 and two of fp8.
    const size_t item_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * item_bytes[type];
}

void deliver_messages() {
    for (const Message& receive : receives) {
        auto sent = std::find_if(sends.begin(), sends.end(), [&](const Message& send) {
            return send.peer == receive.peer && send.bytes == receive.bytes;
        });
        if (sent != sends.end()) copy(receive.data, sent->data, receive.bytes);
    }
    sends.clear();
    receives.clear();
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
    *id = {};
    return 0;
}

int ncclCommInitRank(Communicator** communicator, int size, UniqueId, int rank) {
    *communicator = new Communicator{rank, size};
    return 0;
}

int ncclCommInitRankConfig(Communicator** communicator, int size, UniqueId id, int rank, void*) {
    return ncclCommInitRank(communicator, size, id, rank);
}

int ncclCommInitRankScalable(Communicator** communicator, int size, int rank, int, UniqueId* ids,
                             void*) {
    return ncclCommInitRank(communicator, size, ids[0], rank);
}

// The size of a part cannot be known without the peers. Only a job of one rank splits its group.
int ncclCommSplit(Communicator*, int colour, int, Communicator** part, void*) {
    *part = colour < 0 ? nullptr : new Communicator{0, 1};
    return 0;
}

int ncclCommCount(Communicator* communicator, int* size) {
    *size = communicator->size;
    return 0;
}

int ncclCommUserRank(Communicator* communicator, int* rank) {
    *rank = communicator->rank;
    return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) {
    *error = 0;
    return 0;
}

// A collective is logged with the size of its larger buffer.

int ncclAllReduce(void* input, void* output, size_t count, int type) {
    note("collective", "all_reduce", bytes_of(count, type));
    copy(output, input, bytes_of(count, type));
    return 0;
}

int ncclBroadcast(void* input, void* output, size_t count, int type) {
    note("collective", "broadcast", bytes_of(count, type));
    copy(output, input, bytes_of(count, type));
    return 0;
}

int ncclBcast(void* data, size_t count, int type) { return ncclBroadcast(data, data, count, type); }

int ncclAllGather(void* input, char* output, size_t count, int type, Communicator* group) {
    size_t share = bytes_of(count, type);
    note("collective", "all_gather", share * group->size);
    for (int rank = 0; rank < group->size && is_small(share * group->size); rank++) {
        copy(output + rank * share, input, share);
    }
    return 0;
}

int ncclReduceScatter(char* input, void* output, size_t count, int type, int, Communicator* group) {
    size_t share = bytes_of(count, type);
    note("collective", "reduce_scatter", share * group->size);
    if (is_small(share * group->size)) copy(output, input + group->rank * share, share);
    return 0;
}

int ncclAlltoAll(void* input, void* output, size_t count, int type, Communicator* group) {
    size_t bytes = bytes_of(count, type) * group->size;
    note("collective", "all_to_all", bytes);
    copy(output, input, bytes);
    return 0;
}

int ncclGroupStart() {
    group_depth++;
    return 0;
}

int ncclGroupEnd() {
    if (--group_depth == 0) deliver_messages();
    return 0;
}

int ncclSend(void* data, size_t count, int type, int peer) {
    note("collective", "send", bytes_of(count, type));
    ncclGroupStart();
    sends.push_back({data, bytes_of(count, type), peer});
    return ncclGroupEnd();
}

int ncclRecv(void* data, size_t count, int type, int peer) {
    note("collective", "recv", bytes_of(count, type));
    ncclGroupStart();
    receives.push_back({data, bytes_of(count, type), peer});
    return ncclGroupEnd();
}

}  // extern "C"
