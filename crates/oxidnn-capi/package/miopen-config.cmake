# find_package(miopen) gives the target MIOpen, as MIOpen's own package does, and on Linux MIOpen_static.
get_filename_component(_miopen_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET MIOpen)
  add_library(MIOpen SHARED IMPORTED)
  set_target_properties(MIOpen PROPERTIES
    IMPORTED_LOCATION "${_miopen_prefix}/@SHARED@"
    INTERFACE_INCLUDE_DIRECTORIES "${_miopen_prefix}/include")
  if(WIN32)
    set_target_properties(MIOpen PROPERTIES IMPORTED_IMPLIB "${_miopen_prefix}/lib/MIOpen.lib")
  elseif(APPLE)
    set_target_properties(MIOpen PROPERTIES IMPORTED_SONAME @rpath/libMIOpen.1.dylib)
  else()
    set_target_properties(MIOpen PROPERTIES IMPORTED_SONAME libMIOpen.so.1)
  endif()
endif()
if(NOT TARGET MIOpen_static AND EXISTS "${_miopen_prefix}/lib/libMIOpen.a")
  add_library(MIOpen_static STATIC IMPORTED)
  set_target_properties(MIOpen_static PROPERTIES
    IMPORTED_LOCATION "${_miopen_prefix}/lib/libMIOpen.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_miopen_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()
unset(_miopen_prefix)
