# Defines limitry::limitry, the static library, and limitry::shared, the shared one. A further argument, such as GLOBAL,
# is passed to add_library.
function(limitry_add_targets include_directory library_directory soname)
  add_library(limitry::limitry STATIC IMPORTED ${ARGN})
  set_target_properties(limitry::limitry PROPERTIES
    IMPORTED_LOCATION "${library_directory}/liblimitry.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_directory}"
    INTERFACE_LINK_LIBRARIES "pthread;${CMAKE_DL_LIBS};m")

  add_library(limitry::shared SHARED IMPORTED ${ARGN})
  set_target_properties(limitry::shared PROPERTIES
    IMPORTED_LOCATION "${library_directory}/${soname}"
    IMPORTED_SONAME "${soname}"
    INTERFACE_INCLUDE_DIRECTORIES "${include_directory}")

  if(CMAKE_CXX_COMPILER_LOADED)
    set_target_properties(limitry::limitry limitry::shared PROPERTIES
      INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
endfunction()
