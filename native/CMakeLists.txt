cmake_minimum_required(VERSION 3.18)
project(hushtorch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE bindings.cpp)

# kernels.cpp is compiled once per instruction set, and bindings.cpp picks one at run time.
function(add_kernels name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE HUSH_KERNELS=${name})
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_kernels(avx2 -mavx2)
  add_kernels(avx512 -mavx512f -mavx512dq)
  target_compile_definitions(_native PRIVATE HUSH_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION hushtorch/ring)
