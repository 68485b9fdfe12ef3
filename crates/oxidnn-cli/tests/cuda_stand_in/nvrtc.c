// A stand-in for NVRTC MAJOR.MINOR, which knows the ARCHITECTURES. All three are macros. It compiles nothing.
//
//   STAND_IN_BROKEN  The file of a kernel that fails to compile.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, COMPILATION_ERROR = 6 };

static const int architectures[] = {ARCHITECTURES};
static const char LOG[] = "error: the stand-in does not like this kernel";

#define ANSWER(place, value) return *(place) = (value), SUCCESS

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, SUCCESS; }
int nvrtcGetNumSupportedArchs(int* count) { ANSWER(count, sizeof(architectures) / sizeof(int)); }
int nvrtcGetSupportedArchs(int* list) { return memcpy(list, architectures, sizeof(architectures)), SUCCESS; }

// A program is its source.
int nvrtcCreateProgram(const char** program, const char* source) { ANSWER(program, source); }
int nvrtcDestroyProgram() { return SUCCESS; }
int nvrtcGetProgramLogSize(const char*, size_t* size) { ANSWER(size, sizeof(LOG)); }
int nvrtcGetProgramLog(const char*, char* log) { return strcpy(log, LOG), SUCCESS; }
int nvrtcGetCUBINSize(const char*, size_t* size) { ANSWER(size, 1); }
int nvrtcGetCUBIN(const char*, char* image) { ANSWER(image, 0); }

int nvrtcCompileProgram(const char* program) {
    const char* const broken = getenv("STAND_IN_BROKEN");
    return broken && strstr(program, broken) ? COMPILATION_ERROR : SUCCESS;
}
