cmake_minimum_required(VERSION 3.26)
project(jaxops LANGUAGES CXX)

option(JAXOPS_CUDA "Build the CUDA module" OFF)
option(JAXOPS_PROBES "Add xla_ffi/probes, for the fuzzer and the sanitizers" OFF)
set(JAXOPS_SANITIZE "" CACHE STRING "Value of -fsanitize= for the CPU module")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
include(cmake/PythonPackages.cmake)
find_in_python_package(jaxlib jaxlib/include/xla/ffi/api/ffi.h xla_headers jaxlib_version)

# A family is a folder. Its *.cu files go into the CUDA module, its *cpu.cc files into the CPU
# module, and its other *.cc files into both.
file(GLOB cuda_sources CONFIGURE_DEPENDS xla_ffi/*/*.cu)
file(GLOB cpu_sources CONFIGURE_DEPENDS xla_ffi/*/*cpu.cc)
file(GLOB shared_sources CONFIGURE_DEPENDS xla_ffi/*/*.cc)
list(REMOVE_ITEM shared_sources ${cpu_sources})
if(JAXOPS_PROBES)
  set_source_files_properties(
    xla_ffi/module_cpu.cc xla_ffi/module_cuda.cc xla_ffi/common/call.cc xla_ffi/common/handler.cc
    xla_ffi/common/device.cu PROPERTIES COMPILE_DEFINITIONS JAXOPS_PROBES)
else()
  foreach(sources cuda_sources cpu_sources shared_sources)
    list(FILTER ${sources} EXCLUDE REGEX "/xla_ffi/probes/[^/]*$")
  endforeach()
endif()

if(JAXOPS_SANITIZE)
  set(keep_symbols NOSTRIP)
endif()

function(add_backend name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${keep_symbols}
                      xla_ffi/module_${name}.cc ${shared_sources} ${ARGN})
  target_include_directories(${name} PRIVATE xla_ffi)
  target_include_directories(${name} SYSTEM PRIVATE ${xla_headers}/jaxlib/include)
  target_compile_definitions(${name} PRIVATE JAXOPS_JAXLIB_VERSION="${jaxlib_version}")
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>:-Wall -Wextra>)
  install(TARGETS ${name} LIBRARY DESTINATION _jaxops_native)
endfunction()

add_backend(cpu ${cpu_sources})
# For the vectoriser: no floating-point trap is ever enabled, and marked sums may be reordered.
target_compile_options(cpu PRIVATE -fno-trapping-math -fopenmp-simd)
if(JAXOPS_SANITIZE)
  # Optimising the instrumented code takes far longer than the tests gain by it.
  target_compile_options(cpu PRIVATE -O0 -g1 -fsanitize=${JAXOPS_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(cpu PRIVATE -fsanitize=${JAXOPS_SANITIZE})
endif()

if(JAXOPS_CUDA)
  include(cmake/Cuda.cmake)
  add_backend(cuda ${cuda_sources})
  find_in_python_package(nvidia-cutlass cutlass_library/source/include/cute/tensor.hpp
                         cutlass_site cutlass_version)
  target_include_directories(cuda SYSTEM PRIVATE ${cutlass_site}/cutlass_library/source/include)
  target_compile_definitions(cuda PRIVATE JAXOPS_CUDA_MODULE)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set_property(SOURCE xla_ffi/module_cuda.cc APPEND
               PROPERTY COMPILE_DEFINITIONS JAXOPS_ARCHITECTURES="${architectures}")
  target_compile_options(cuda PRIVATE
                         $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --extended-lambda>)
  # Keep the static CUDA runtime's symbols apart from those of the runtime that JAX loads.
  target_link_options(cuda PRIVATE LINKER:--exclude-libs,ALL)
  if(JAXOPS_PROBES)
    target_link_options(cuda PRIVATE LINKER:--wrap=__cudaRegisterFunction)
  endif()
  set_target_properties(cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
endif()
