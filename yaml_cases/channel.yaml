# Periodic along two axes and walled along the third, with a third of the periodic modes dropped.
name: channel
shape: [32, 17, 32]
transform: real_forward
kinds: [fft, dct1, fft]
modes: [21, 17, 21]
output:
  layout: any
round_trip: true
