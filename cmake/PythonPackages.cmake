# Finds the installed Python distribution `package` without importing it, checks that it holds
# `file`, and sets `root_variable` to its site directory and `version_variable` to its version.
function(find_in_python_package package file root_variable version_variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; d = m.distribution('${package}'); \
print(d.locate_file(''), d.version, sep=';', end='')"
    OUTPUT_VARIABLE found
    RESULT_VARIABLE failed
    ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}: see pyproject.toml.")
  endif()
  list(GET found 0 root)
  list(GET found 1 version)
  if(NOT EXISTS "${root}/${file}")
    message(FATAL_ERROR "${package} ${version} does not hold ${file}.")
  endif()
  set(${root_variable} "${root}" PARENT_SCOPE)
  set(${version_variable} "${version}" PARENT_SCOPE)
endfunction()
