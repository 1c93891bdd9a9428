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

# A family is a folder. Its *.cu files go into the CUDA module, its *cpu.cc files into the CPU
# module, and its other *.cc files into both.
file(GLOB cuda_sources CONFIGURE_DEPENDS xla_ffi/*/*.cu)
file(GLOB cpu_sources CONFIGURE_DEPENDS xla_ffi/*/*cpu.cc)
file(GLOB shared_sources CONFIGURE_DEPENDS xla_ffi/*/*.cc)
list(REMOVE_ITEM shared_sources ${cpu_sources})
if(JAXOPS_PROBES)
  # Only these files differ, so ccache serves the kernels to builds with and without probes.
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

# Adds the Python module `name`, and the library `name`_ops of all its other code. That library
# knows nothing of Python, so the builds for different Pythons share its objects through ccache.
function(add_backend name)
  add_library(${name}_ops OBJECT ${shared_sources} ${ARGN})
  target_include_directories(${name}_ops PUBLIC xla_ffi)
  target_include_directories(${name}_ops SYSTEM PRIVATE ${xla_headers}/jaxlib/include)
  target_compile_options(${name}_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS ${keep_symbols}
                      xla_ffi/module_${name}.cc)
  target_link_libraries(${name} PRIVATE ${name}_ops)
  target_compile_definitions(${name} PRIVATE JAXOPS_JAXLIB_VERSION="${jaxlib_version}")
  install(TARGETS ${name} LIBRARY DESTINATION _jaxops_native)
endfunction()

add_backend(cpu ${cpu_sources})
# For the vectoriser: no floating-point trap is ever enabled, and marked sums may be reordered.
target_compile_options(cpu_ops PRIVATE -fno-trapping-math -fopenmp-simd)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Arm compilers fuse a product and a sum wherever they can, and exact geometry needs each rounded.
  target_compile_options(cpu_ops PRIVATE -ffp-contract=off)
endif()
if(JAXOPS_SANITIZE)
  # Optimising the instrumented code takes far longer than the tests gain by it.
  target_compile_options(cpu_ops PUBLIC -O0 -g1 -fsanitize=${JAXOPS_SANITIZE}
                                        -fno-sanitize-recover=all)
  target_link_options(cpu PRIVATE -fsanitize=${JAXOPS_SANITIZE})
endif()

if(JAXOPS_CUDA)
  include(cmake/CudaArchitectures.cmake)
  include(cmake/Cuda.cmake)
  add_backend(cuda ${cuda_sources})
  add_cuda_architectures(cuda_ops)
  find_in_python_package(nvidia-cutlass cutlass_library/source/include/cute/tensor.hpp
                         cutlass_site cutlass_version)
  target_include_directories(cuda_ops SYSTEM PRIVATE ${cutlass_site}/cutlass_library/source/include)
  target_compile_definitions(cuda_ops PUBLIC JAXOPS_CUDA_MODULE)
  target_compile_options(
    cuda_ops PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --extended-lambda --compress-mode=size>)

  list(JOIN jaxops_architectures " " architectures)
  target_compile_definitions(cuda PRIVATE JAXOPS_ARCHITECTURES="${architectures}"
                                          JAXOPS_IMITATE="${JAXOPS_IMITATE}")
  set_target_properties(cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  # Keep the static CUDA runtime's symbols apart from those of the runtime that JAX loads.
  target_link_options(cuda PRIVATE LINKER:--exclude-libs,ALL)
  if(JAXOPS_PROBES)
    target_link_options(cuda PRIVATE LINKER:--wrap=__cudaRegisterFunction)
  endif()
endif()
