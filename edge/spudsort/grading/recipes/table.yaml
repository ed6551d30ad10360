# An example for washed table crop, which is graded on appearance.
defects:
  greening: {sensitivity: 65}
  rot: {sensitivity: 65}
  black_dot: {tolerated_pct: 10}
  common_scab: {tolerated_pct: 3}
  black_scurf: {tolerated_pct: 2}
  others: {sensitivity: 50}
undersize: {mesh_mm: 45}
oversize: {mesh_mm: 85}
