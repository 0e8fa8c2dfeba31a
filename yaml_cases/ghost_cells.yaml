# Strides are in elements. Rank 0's brick lies in an array with two ghost cells on each side; rank 1's is column-major.
name: strided bricks
shape: [12, 10, 8]
input:
  bricks:
    - {rank: 0, lower: [0, 0, 0], upper: [7, 10, 8], stride: [168, 12, 1]}
    - {rank: 1, lower: [7, 0, 0], upper: [12, 10, 8], stride: [1, 5, 50]}
output:
  bricks:
    - {rank: 0, lower: [0, 0, 0], upper: [12, 10, 8], stride: [200, 20, 2]}
