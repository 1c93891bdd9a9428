# Enables the CUDA language with the compiler from PyPI, unless CUDACXX names another.
if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_in_python_package(nvidia-cuda-nvcc nvidia/cu13/bin/nvcc cuda_site cuda_version)
  set(CMAKE_CUDA_COMPILER "${cuda_site}/nvidia/cu13/bin/nvcc")
  # nvcc looks for its runtime in lib64, but the wheels put it in lib.
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${cuda_site}/nvidia/cu13/lib")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
enable_language(CUDA)
