"""The cpu suite as a chart: each job's time for qtool and for its fastest peer."""

from matplotlib.figure import Figure

PEERS = ("ONNX Runtime", "PyTorch", "NumPy")


def draw(rows, path):
    rows = [row for row in rows if "NumPy" in row.timings]
    ours = [row.timings["qtool"].median * 1e3 for row in rows]
    peers = [
        min((row.timings[p].median * 1e3, p) for p in PEERS if p in row.timings) for row in rows
    ]
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.barh([y - 0.2 for y in places], ours, 0.4, label="qtool")
    bars = axes.barh(
        [y + 0.2 for y in places], [ms for ms, _ in peers], 0.4, color="0.7", label="fastest peer"
    )
    axes.bar_label(bars, [name for _, name in peers], padding=3, fontsize=7)
    axes.set_yticks(places, [row.name for row in rows], fontsize=8)
    axes.set(
        xlabel="milliseconds for 2^26 values (shorter is faster)", ylim=(len(rows) - 0.4, -0.6)
    )
    axes.margins(x=0.15)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=90)
