# The test programs, built as a user's project would be. OXIDNN_DEVICE=cuda or hip runs them on a GPU.
cmake_minimum_required(VERSION 3.16)
project(miopen_tests C)
find_package(miopen 3 REQUIRED)
enable_testing()

add_compile_options(-Wall -Wextra -Wpedantic -Werror)
add_library(support STATIC support.c)
target_include_directories(support PUBLIC $<TARGET_PROPERTY:MIOpen,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(support PUBLIC m dl pthread)

foreach(program attention batch_norm conv descriptors dropout formats fusion handle losses norms pointwise reductions rnn)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} support MIOpen)
  add_test(${program} ${program})
endforeach()

# A benchmark, not a test.
add_executable(call_cost call_cost.c)
target_link_libraries(call_cost support MIOpen)

add_executable(static_dropout dropout.c)
target_link_libraries(static_dropout support MIOpen_static)
add_test(static_dropout static_dropout)
