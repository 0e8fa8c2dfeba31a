# A callback on a brick serves all of that rank's bricks on the same device. On the CPU, devices are labels.
name: a callback per device
shape: [24, 20]
input:
  bricks:
    - {rank: 0, device: 0, lower: [0, 0], upper: [5, 20], load: {op: multiply, scalar: 2}}
    - {rank: 0, device: 0, lower: [5, 0], upper: [9, 20]}      # doubled too
    - {rank: 0, device: 1, lower: [9, 0], upper: [16, 20], load: {op: divide, scalar: 3}}
    - {rank: 1, device: 0, lower: [16, 0], upper: [24, 20]}    # another rank's device 0: no callback
round_trip: true
