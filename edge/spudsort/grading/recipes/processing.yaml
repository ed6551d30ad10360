# An example for chips and crisps. Defects that peeling removes are tolerated; stones would break the slicer blades.
defects:
  foreign: {sensitivity: 80}
  rot: {sensitivity: 60}
  greening: {tolerated_pct: 10}
  damaged: {serious_only: true}
  common_scab: {tolerated_pct: 30}
  black_scurf: {sensitivity: 0}
  black_dot: {sensitivity: 0}
  imbalance: {sensitivity: 10}
  others: {sensitivity: 50}
undersize: {mesh_mm: 40, length_mm: 50}
