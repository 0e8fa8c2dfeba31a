# Only the shape is required: a complex forward transform in double, in slabs, on any number of ranks.
shape: [32, 24, 20]
