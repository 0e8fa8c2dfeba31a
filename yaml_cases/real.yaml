# `shape` is always the space side. The last axis of the spectrum has 27 // 2 + 1 = 14 entries.
name: real forward, in place
shape: [20, 18, 27]
transform: real_forward
placement: in_place
round_trip: true
---
name: real inverse, from bricks that cut the halved axis
shape: [20, 18, 27]
transform: real_inverse
input:
  bricks:
    - {rank: 0, lower: [0, 0, 0], upper: [20, 18, 9]}
    - {rank: 1, lower: [0, 0, 9], upper: [20, 18, 14]}
round_trip: true
