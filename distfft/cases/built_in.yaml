# What `distfft run` runs when it is given no case. It fits any number of ranks.
name: built-in
shape: [45, 38, 29]
input:
  grid: [-1, 1, 1]
  load: {op: multiply, scalar: 0.457813941}
output:
  grid: [1, -1, 1]
  store: {op: add, scalar: 0.391504938}
round_trip: true
