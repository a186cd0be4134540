#!/bin/sh
# Makes sure that GoogleTest is installed. It is the one test tool that PyPI does not carry.
set -e
if echo '#include <gmock/gmock.h>' | "${CXX:-c++}" -x c++ -std=c++20 -E - >/dev/null 2>&1; then
  exit 0
fi
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq libgtest-dev libgmock-dev
else
  echo "The C++ tests need GoogleTest: sudo apt-get install libgtest-dev libgmock-dev" >&2
  exit 1
fi
