// hiprtc, as a call of the `compile` script. A code object is a shared library, and so is "bitcode".
#include <hip/hiprtc.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "stand_in.hpp"

namespace {

struct Program {
    std::string source, log, code;
    bool relocatable = false;
};

Program& program(hiprtcProgram handle) { return *(Program*)handle; }

std::string take(const std::string& path) {
    std::stringstream bytes;
    bytes << std::ifstream(path).rdbuf();
    std::filesystem::remove(path);
    return bytes.str();
}

hiprtcResult size_of(hiprtcProgram handle, size_t* size, bool relocatable) {
    *size = program(handle).code.size();
    return *size && program(handle).relocatable == relocatable ? HIPRTC_SUCCESS : HIPRTC_ERROR_INVALID_PROGRAM;
}

hiprtcResult copy(const std::string& bytes, char* to) { return bytes.copy(to, bytes.size()), HIPRTC_SUCCESS; }

}  // namespace

#if HIP_VERSION_MAJOR >= 7
using Strings = const char* const*;
#else
using Strings = const char**;
#endif

hiprtcResult hiprtcVersion(int* major, int* minor) { return *major = 0, *minor = BUILD_STAMP, HIPRTC_SUCCESS; }

hiprtcResult hiprtcCreateProgram(hiprtcProgram* handle, const char* source, const char*, int headers, Strings, Strings) {
    *handle = (hiprtcProgram) new Program{source};
    return headers ? HIPRTC_ERROR_INVALID_INPUT : HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram handle, int count, Strings options) {
    static std::atomic<int> calls;
    std::string stem = BUILD_FOLDER "/program-" + std::to_string(getpid()) + "-" + std::to_string(++calls);
    // SPIR-V is bitcode without -fgpu-rdc, and is refused with it.
    for (int number = 0; number < count; number++)
        program(handle).relocatable ^= !strcmp(options[number], "-fgpu-rdc") || strstr(options[number], "amdgcnspirv");
    std::ofstream(stem + ".hip") << program(handle).source;
    int status = system(("'" BUILD_FOLDER "/compile' <'" + stem + ".hip' >'" + stem + ".code' 2>'" + stem + ".log'").c_str());
    take(stem + ".hip"), program(handle).code = take(stem + ".code"), program(handle).log = take(stem + ".log");
    return status ? HIPRTC_ERROR_COMPILATION : HIPRTC_SUCCESS;
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* handle) { return delete &program(*handle), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram handle, size_t* size) { return *size = program(handle).log.size(), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetProgramLog(hiprtcProgram handle, char* to) { return copy(program(handle).log, to); }
hiprtcResult hiprtcGetCodeSize(hiprtcProgram handle, size_t* size) { return size_of(handle, size, false); }
hiprtcResult hiprtcGetCode(hiprtcProgram handle, char* to) { return copy(program(handle).code, to); }
hiprtcResult hiprtcGetBitcodeSize(hiprtcProgram handle, size_t* size) { return size_of(handle, size, true); }
hiprtcResult hiprtcGetBitcode(hiprtcProgram handle, char* to) { return copy(program(handle).code, to); }

hiprtcResult hiprtcLinkCreate(unsigned, hiprtcJIT_option*, void**, hiprtcLinkState* state) {
    return *state = (hiprtcLinkState) new std::string, HIPRTC_SUCCESS;
}

hiprtcResult hiprtcLinkAddData(hiprtcLinkState state, hiprtcJITInputType kind, void* code, size_t size, const char*, unsigned,
                               hiprtcJIT_option*, void**) {
    ((std::string*)state)->assign((char*)code, size);
    return kind == HIPRTC_JIT_INPUT_LLVM_BITCODE ? HIPRTC_SUCCESS : HIPRTC_ERROR_INVALID_INPUT;
}

hiprtcResult hiprtcLinkComplete(hiprtcLinkState state, void** code, size_t* size) {
    return *code = ((std::string*)state)->data(), *size = ((std::string*)state)->size(), HIPRTC_SUCCESS;
}

hiprtcResult hiprtcLinkDestroy(hiprtcLinkState state) { return delete (std::string*)state, HIPRTC_SUCCESS; }
