# A Python callback damps each wave number while the spectrum is loaded. The path is relative to this file.
name: one step of the heat equation
shape: [32, 32, 32]
transform: real_inverse
input:
  load: {python: "spectral.py:diffuse", data: {t: 1e-2}}
output:
  store: {python: "spectral.py:weigh_planes", data: {weights: [1, 0.5, 0.25, 0.125]}}
