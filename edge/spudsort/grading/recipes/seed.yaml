# An example for seed. Rejects defects that transmit disease to the field, and tolerates cosmetic ones.
defects:
  rot: {sensitivity: 75}
  black_scurf: {sensitivity: 60}
  common_scab: {tolerated_pct: 15}
  black_dot: {tolerated_pct: 25}
  damaged: {serious_only: true}
  greening: {sensitivity: 0}
  depression: {sensitivity: 20}
  others: {sensitivity: 50}
undersize: {mesh_mm: 25}
oversize: {mesh_mm: 55}
