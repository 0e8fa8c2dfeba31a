# The volumes add up, but row 4 is held twice and row 7 not at all.
name: bricks that do not tile
shape: [8, 6]
input:
  bricks:
    - {lower: [0, 0], upper: [5, 6]}
    - {lower: [4, 0], upper: [7, 6]}
expect: layout_error
