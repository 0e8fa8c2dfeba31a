# Needs an even number of ranks.
name: pencils in, other pencils out
shape: [36, 30, 28]
norm: ortho
input: {grid: [2, -1, 1]}
output: {grid: [1, 2, -1]}
round_trip: true
