"""Draws a plane of values for the other examples. It needs Matplotlib."""

from matplotlib.figure import Figure


def draw(file, plane, extent, title, label, names="xy", colours="magma", curve=None):
    """`curve`, if given, is drawn beside it on a logarithmic scale: x values, y values, and the labels of both."""
    figure = Figure(figsize=(9 if curve else 5, 4), layout="constrained")
    axes, *beside = figure.subplots(1, 2 if curve else 1, squeeze=False)[0]
    image = axes.imshow(plane.T, origin="lower", extent=extent, cmap=colours, interpolation="bicubic")
    axes.set(title=title, xlabel=names[0], ylabel=names[1])
    figure.colorbar(image, label=label)
    for second in beside:
        second.semilogy(*curve[:2])
        second.set(xlabel=curve[2], ylabel=curve[3])
    figure.savefig(file, dpi=80)
