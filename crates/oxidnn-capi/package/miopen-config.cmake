# find_package(miopen) gives the target MIOpen, as MIOpen's own package does, and MIOpen_static.
get_filename_component(_miopen_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET MIOpen)
  add_library(MIOpen SHARED IMPORTED)
  set_target_properties(MIOpen PROPERTIES
    IMPORTED_LOCATION "${_miopen_prefix}/lib/libMIOpen.so.1"
    IMPORTED_SONAME libMIOpen.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_miopen_prefix}/include")
  add_library(MIOpen_static STATIC IMPORTED)
  set_target_properties(MIOpen_static PROPERTIES
    IMPORTED_LOCATION "${_miopen_prefix}/lib/libMIOpen.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_miopen_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()
unset(_miopen_prefix)
