"""Draw the benchmark's table."""

import matplotlib.pyplot as plt

AHEAD, BEHIND, SHARE = "#2a7f62", "#c8553d", "#4a6fa5"


def draw(path, title, names, ratios, shares, cap):
    """Two bars for each kernel: its speed over its best peer's, up to `cap`, and its share of the peak."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (peers, peak) = plt.subplots(
        1, 2, sharey=True, figsize=(10, 1 + len(names) / 4.5), layout="tight"
    )
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    bars = peers.barh(names, [min(ratio, cap) for ratio in ratios], color=colours)
    peers.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2)
    peers.set(xlabel="Speed over the best peer's", xlim=(0, cap + 0.5), ylim=(len(names) - 0.4, -0.6))
    peak.bar_label(peak.barh(names, shares, color=SHARE), [f"{share:.0%}" for share in shares], padding=2)
    peak.set(xlabel="Share of the measured bandwidth or fp32 FMA peak", xlim=(0, max(1, *shares) + 0.15))
    for axes in (peers, peak):
        axes.axvline(1, color="gray", linewidth=0.7, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
