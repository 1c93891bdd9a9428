cmake_minimum_required(VERSION 3.26)
project(jaxops LANGUAGES CXX)

option(JAXOPS_CUDA "Build the CUDA module" OFF)
option(JAXOPS_PROBES "Add xla_ffi/probes, for the fuzzer and the sanitizers" OFF)
set(JAXOPS_SANITIZE "" CACHE STRING "Value of -fsanitize= for the CPU module")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

include(cmake/Ccache.cmake)
include(cmake/PythonPackages.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_in_python_package(jaxlib jaxlib/include/xla/ffi/api/ffi.h xla_headers jaxlib_version)

# Each module gets its own instance of the xla_ffi directory, because a source file has one language
# in a directory, and the *portable.cc files are C++ in one module and CUDA in the other.
set(backend cpu)
add_subdirectory(xla_ffi cpu)
if(JAXOPS_CUDA)
  include(cmake/CudaArchitectures.cmake)
  include(cmake/Cuda.cmake)
  set(backend cuda)
  add_subdirectory(xla_ffi cuda)
endif()
