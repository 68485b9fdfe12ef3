// A stand-in for hiprtc. Its "code object" is the program itself, which runtime.cpp hands to the emulator: the
// instruction set, the source, each header's name and text, and an empty string, each ending in a zero.
//
// STAND_IN_CLANG   A command that compiles each program instead, with hiprtc's options. Its output is then the code.
//                  It is for instruction sets that are newer than the real hiprtc at hand.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

struct Program {
    std::string strings;
    std::string code;
    std::string log;
};

static int copy_out(const std::string& bytes, char* to) {
    bytes.copy(to, bytes.size());
    return 0;
}

static int size_of(const std::string& bytes, size_t* size) {
    *size = bytes.size();
    return 0;
}

static std::string contents(const std::string& path) {
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
}

// Runs a compiler on the program's files, and keeps its output and its log.
static bool compiles(Program& program, const std::string& command) {
    std::string folder = std::filesystem::temp_directory_path() / "stand-in-XXXXXX";
    if (!mkdtemp(folder.data())) return false;
    const auto next = [](const char* string) { return string + std::strlen(string) + 1; };
    std::ofstream(folder + "/kernel") << program.strings.c_str();
    for (const char* name = next(program.strings.c_str()); *name; name = next(next(name))) {
        const std::filesystem::path path = folder + "/" + name;
        std::filesystem::create_directories(path.parent_path());
        std::ofstream(path) << next(name);
    }
    const int status = std::system(("cd " + folder + " && " + command + " -I. kernel -o code 2> log").c_str());
    program.code = contents(folder + "/code");
    program.log = contents(folder + "/log");
    std::filesystem::remove_all(folder);
    return status == 0;
}

extern "C" {

int hiprtcCreateProgram(Program** program, const char* source, const char*, int count, const char** texts,
                        const char** names) {
    std::string strings = source + std::string(1, 0);
    for (int i = 0; i < count; i++) {
        strings += names[i] + std::string(1, 0) + texts[i] + std::string(1, 0);
    }
    *program = new Program{strings + std::string(1, 0), "", ""};
    return 0;
}

int hiprtcCompileProgram(Program* program, int count, const char** options) {
    constexpr int COMPILATION_ERROR = 6;
    if (std::strstr(program->strings.c_str(), "HIP_VERSION_MAJOR")) {
        program->log = "warning: release=7.0;";
        return COMPILATION_ERROR;
    }
    const std::string prefix = "--offload-arch=";
    std::string all_options;
    for (int i = 0; i < count; i++) {
        all_options = all_options + " " + options[i];
        if (std::string(options[i]).starts_with(prefix)) {
            program->code = options[i] + prefix.size() + std::string(1, 0) + program->strings;
        }
    }
    const char* clang = std::getenv("STAND_IN_CLANG");
    if (clang && !compiles(*program, clang + all_options)) return COMPILATION_ERROR;
    return program->code.empty() ? COMPILATION_ERROR : 0;
}

int hiprtcGetProgramLogSize(Program* program, size_t* size) { return size_of(program->log, size); }
int hiprtcGetProgramLog(Program* program, char* to) { return copy_out(program->log, to); }
int hiprtcGetCodeSize(Program* program, size_t* size) { return size_of(program->code, size); }
int hiprtcGetCode(Program* program, char* to) { return copy_out(program->code, to); }

int hiprtcDestroyProgram(Program** program) {
    delete *program;
    return 0;
}
}
