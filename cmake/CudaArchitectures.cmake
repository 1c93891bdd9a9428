# Chooses the GPUs to compile for, as `jaxops_architectures`.
option(JAXOPS_ALL_GPUS "Compile for every supported GPU, and not only for this machine's" OFF)
set(JAXOPS_IMITATE "" CACHE STRING "75 or 80: compile that GPU's kernels to run on Hopper")
set(JAXOPS_TENSOR_CORE_ARCHITECTURES "" CACHE STRING
    "More architectures for the tensor-core files alone, to check that they compile")

# Each generation needs machine code, since driver 580 cannot read the PTX of this compiler. The PTX
# of 120 is for later GPUs, which come with later drivers.
set(all_gpus 75-real 80-real 90a-real 100-real 120)

function(find_installed_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
    foreach(capability IN LISTS capabilities)
      if(capability VERSION_GREATER 12.1)  # newer than this compiler
        list(APPEND found 120)
      elseif(capability VERSION_EQUAL 9.0)  # the suffix enables wgmma
        list(APPEND found 90a-real)
      elseif(capability VERSION_GREATER_EQUAL 7.5)
        string(REPLACE "." "" number ${capability})
        list(APPEND found ${number}-real)
      endif()
    endforeach()
  endif()
  list(REMOVE_DUPLICATES found)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

if(JAXOPS_IMITATE)
  set(jaxops_architectures 90-real)
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(jaxops_architectures $ENV{CUDAARCHS})
elseif(NOT JAXOPS_ALL_GPUS)
  find_installed_gpus(jaxops_architectures)
endif()
if(NOT jaxops_architectures)
  set(jaxops_architectures ${all_gpus})
endif()
message(STATUS "jaxops: compiling for ${jaxops_architectures}")
set(CMAKE_CUDA_ARCHITECTURES ${jaxops_architectures})

# Applies the two options that tests use to the object library `target`.
function(add_cuda_architectures target)
  if(JAXOPS_IMITATE)
    # The older GPU's PTX is assembled for Hopper, so kernels and host alike take its paths. It gets
    # the least shared memory of any GPU that takes them: Turing's, or that of sm_86 and sm_120.
    set(shared_kib_75 64)
    set(shared_kib_80 99)
    if(NOT DEFINED shared_kib_${JAXOPS_IMITATE})
      message(FATAL_ERROR "JAXOPS_IMITATE must be 75 or 80, got ${JAXOPS_IMITATE}.")
    endif()
    math(EXPR shared_bytes "${shared_kib_${JAXOPS_IMITATE}} * 1024")
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(
      ${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${JAXOPS_IMITATE},code=sm_90>"
      $<$<COMPILE_LANGUAGE:CUDA>:-DJAXOPS_IMITATED_SHARED_BYTES=${shared_bytes}>)
  endif()

  get_target_property(tensor_core_sources ${target} SOURCES)
  list(FILTER tensor_core_sources INCLUDE REGEX "/(deform/conv/dense|sparse/conv)/[^/]*\\.cu$")
  foreach(number IN LISTS JAXOPS_TENSOR_CORE_ARCHITECTURES)
    set_property(SOURCE ${tensor_core_sources} APPEND
                 PROPERTY COMPILE_OPTIONS "-gencode=arch=compute_${number},code=sm_${number}")
  endforeach()
endfunction()
