# Axis 0 is not transformed, so it is the batch, and each rank keeps all three components.
name: a vector field in single precision
shape: [3, 32, 32, 32]
axes: [1, 2, 3]
transform: real_forward
precision: single
norm: forward
output: {layout: any}
