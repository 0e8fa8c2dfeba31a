# Four ranks hold two, one, one and no input bricks, and another set of bricks of the output.
name: uneven bricks with callbacks
shape: [60, 50, 42]
input:
  load: {op: multiply, scalar: 0.457813941}   # on the side, so for every brick
  bricks:
    - {rank: 0, device: 0, lower: [0, 0, 0], upper: [17, 50, 30]}
    - {rank: 0, device: 1, lower: [0, 0, 30], upper: [17, 50, 42]}
    - {rank: 1, lower: [17, 0, 0], upper: [60, 11, 42]}
    - {rank: 2, lower: [17, 11, 0], upper: [60, 50, 42]}
output:
  store: {op: add, scalar: 0.391504938}
  bricks:
    - {rank: 3, lower: [0, 0, 0], upper: [60, 7, 42]}
    - {rank: 2, lower: [0, 7, 0], upper: [25, 50, 42]}
    - {rank: 1, lower: [25, 7, 0], upper: [60, 50, 5]}
    - {rank: 0, lower: [25, 7, 5], upper: [60, 50, 42]}
round_trip: true
