"""Heat maps of a report's errors."""

from typing import Any

import numpy as np

from msjax.check.report import Report
from msjax.errors import ArgumentError


def heat_maps(report: Report) -> Any:
    try:
        from matplotlib import colors, pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: install msjax's extra `plot`") from error
    findings = [finding for finding in report.findings if finding.excess is not None]
    if not findings:
        raise ArgumentError(f"there are no errors to draw: the verdict is {report.verdict}")
    figure, panels = pyplot.subplots(
        1, len(findings), figsize=(5 * len(findings), 4), squeeze=False, layout="constrained"
    )
    for finding, panel in zip(findings, panels[0], strict=True):
        excess = np.atleast_2d(np.clip(np.asarray(finding.excess), 1e-3, 1e3))
        # Of a larger array, show the two axes along which the error varies most.
        spread = [
            np.log(np.moveaxis(excess, a, 0)).reshape(n, -1).mean(1).std()
            for a, n in enumerate(excess.shape)
        ]
        hidden = tuple(np.argsort(spread)[:-2])
        rows, columns = (axis for axis in range(excess.ndim) if axis not in hidden)
        image = panel.imshow(
            excess.max(hidden), norm=colors.LogNorm(1e-3, 1e3), cmap="coolwarm", aspect="auto"
        )
        panel.set_title(f"{finding.name} {list(finding.shape)}", parse_math=False)
        if len(finding.shape) > 1:
            panel.set(ylabel=f"axis {rows}", xlabel=f"axis {columns}")
    figure.colorbar(image, ax=panels, label="error / tolerance")
    return figure
