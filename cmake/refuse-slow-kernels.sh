#!/bin/sh
# Runs a compiler command, and fails it if ptxas spilled registers, serialised wgmma or ignored
# setmaxnreg. ptxas mentions these only in passing, and each costs a large share of the speed.
report=$("$@" 2>&1)
status=$?
[ -z "$report" ] || printf '%s\n' "$report" >&2
if printf '%s' "$report" | grep -qE 'Registers are spilled|Potential Performance Loss|C75(08|1[0-9])'; then
  echo "error: ptxas made a slow kernel; see its report above" >&2
  exit 1
fi
exit $status
