// cuDNN's graph API, which torch uses for attention. Here every graph has exactly one engine.

#include "emulator.h"

using namespace emulator;

namespace {

// The numbers are those of cudnn_graph.h, which not every install of torch has.
const int EXECUTION_PLAN_DESCRIPTOR = 5;
const int HEURISTIC_RESULTS_ATTRIBUTE = 202;
const int ENGINE_OF_CONFIG_ATTRIBUTE = 300;
const int BOOLEAN_TYPE = 2, INT64_TYPE = 3, BEHAVIOR_NOTE_TYPE = 23;

struct Descriptor {
    int type;
};

}  // namespace

extern "C" {

int cudnnCreate(void** handle) { return create(handle); }

int cudnnBackendCreateDescriptor(int type, Descriptor** descriptor) {
    *descriptor = new Descriptor{type};
    return 0;
}

// On a real card, building a plan takes far longer than running it.
int cudnnBackendFinalize(Descriptor* descriptor) {
    if (descriptor->type == EXECUTION_PLAN_DESCRIPTOR) note("plan", "cudnn");
    return 0;
}

int cudnnBackendExecute() {
    note("kernel", "cudnn_attention");
    return 0;
}

// A number, such as the size of a workspace, is 0. A list is empty, but for that of the engines.
int cudnnBackendGetAttribute(Descriptor*, int attribute, int type, long room, long* count,
                             void* values) {
    bool is_engine =
        attribute == HEURISTIC_RESULTS_ATTRIBUTE || attribute == ENGINE_OF_CONFIG_ATTRIBUTE;
    if (count) *count = is_engine || type == INT64_TYPE || type == BOOLEAN_TYPE;
    if (values && room && type == INT64_TYPE) *(long*)values = 0;
    if (values && room && type == BEHAVIOR_NOTE_TYPE) *(int*)values = 0;
    return 0;
}

}  // extern "C"
