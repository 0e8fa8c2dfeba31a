name: prime lengths, unnormalised as in rocFFT
shape: [13, 31, 17]
transform: complex_inverse
norm: none
scale: 0.1239
round_trip: true
---
name: fewer planes than ranks
shape: [2, 2, 3]
transform: real_forward
---
name: five dimensions, three of them transformed
shape: [4, 5, 3, 6, 7]
axes: [4, 0, 3]
transform: real_forward
