# Builds the Python module of one `backend`, which is cpu or cuda. A file's name says where it goes:
#   *.cu           into the CUDA module;
#   *cpu.cc        into the CPU module;
#   *portable.cc   into both: these are kernels written once, which nvcc compiles for the GPU;
#   any other .cc  into both, as host code.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
list(FILTER sources EXCLUDE REGEX "/module_(cpu|cuda)\\.cc$")
if(backend STREQUAL cpu)
  list(FILTER sources EXCLUDE REGEX "\\.cu$")
else()
  list(FILTER sources EXCLUDE REGEX "cpu\\.cc$")
  set(portable_sources ${sources})
  list(FILTER portable_sources INCLUDE REGEX "portable\\.cc$")
  set_source_files_properties(${portable_sources} PROPERTIES LANGUAGE CUDA)
endif()

if(JAXOPS_PROBES)
  # Only these files differ, so ccache serves the kernels to builds with and without probes.
  set_source_files_properties(
    module_${backend}.cc core/ffi/call.cc core/ffi/handler.cc core/cuda/device.cu
    PROPERTIES COMPILE_DEFINITIONS JAXOPS_PROBES)
else()
  list(FILTER sources EXCLUDE REGEX "/xla_ffi/probes/[^/]*$")
endif()

# This library knows nothing of Python, so the builds for different Pythons share its objects
# through ccache.
add_library(${backend}_ops OBJECT ${sources})
target_include_directories(${backend}_ops PUBLIC .)
target_include_directories(${backend}_ops SYSTEM PRIVATE ${xla_headers}/jaxlib/include)
target_compile_options(${backend}_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

if(JAXOPS_SANITIZE)
  set(keep_symbols NOSTRIP)
endif()
nanobind_add_module(${backend} STABLE_ABI NB_SUPPRESS_WARNINGS ${keep_symbols} module_${backend}.cc)
target_link_libraries(${backend} PRIVATE ${backend}_ops)
target_compile_definitions(${backend} PRIVATE JAXOPS_JAXLIB_VERSION="${jaxlib_version}")
install(TARGETS ${backend} LIBRARY DESTINATION _jaxops_native)

if(backend STREQUAL cpu)
  # For the vectoriser: no floating-point trap is ever enabled, and marked sums may be reordered.
  target_compile_options(cpu_ops PRIVATE -fno-trapping-math -fopenmp-simd)
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # Arm compilers fuse a product and a sum wherever they can, and exact geometry needs each
    # rounded.
    target_compile_options(cpu_ops PRIVATE -ffp-contract=off)
  endif()
  # Distances between points must round as NumPy's do, on every processor.
  set(point_sources ${sources})
  list(FILTER point_sources INCLUDE REGEX "/xla_ffi/points/")
  set_source_files_properties(${point_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
  if(JAXOPS_SANITIZE)
    # Optimising the instrumented code takes far longer than the tests gain by it.
    target_compile_options(cpu_ops PUBLIC -O0 -g1 -fsanitize=${JAXOPS_SANITIZE}
                                          -fno-sanitize-recover=all)
    target_link_options(cpu PRIVATE -fsanitize=${JAXOPS_SANITIZE})
  endif()
else()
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
