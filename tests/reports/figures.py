"""Lets a test look at what a chart draws."""

from matplotlib.figure import Figure


def record_figures(monkeypatch):
    """A list that receives every matplotlib figure that is saved from now on."""
    figures, save = [], Figure.savefig

    def savefig(figure, *args, **options):
        figures.append(figure)
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", savefig)
    return figures
