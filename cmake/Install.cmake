# The C++ package, for find_package(octavo).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/octavo")
install(TARGETS octavo EXPORT octavo-targets)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT octavo-targets NAMESPACE octavo:: DESTINATION "${package_dir}")

configure_package_config_file(cmake/octavo-config.cmake.in octavo-config.cmake
  INSTALL_DESTINATION "${package_dir}")
# Programs written against one release keep working with every later one.
write_basic_package_version_file(octavo-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/octavo-config.cmake"
  "${PROJECT_BINARY_DIR}/octavo-config-version.cmake"
  DESTINATION "${package_dir}")
