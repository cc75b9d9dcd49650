from xml.etree import ElementTree

import pytest

from paddle_lr.schedules.plots import Line, rate_label, rates_figure, save

pytest.importorskip("matplotlib")


def labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_distant_rates_get_panels_and_equal_ones_one_line():
    lines = [Line(name, [0, 1], [rate, 0]) for name, rate in zip("abcd", (1e-5, 1.0, 0.5, 1e-5))]
    assert [labels(axes) for axes in rates_figure(lines, "Epoch").axes] == [["b", "c"], ["a, d"]]


def test_names_stay_text(tmp_path):
    names = ["$\\nosuch{$", "_<script>&"]
    save(rates_figure([Line(name, [0, 1], [1, end]) for end, name in enumerate(names)], "Epoch"), tmp_path / "a.svg")
    assert set(names) <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())


def test_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.png or \.svg"):
        save(rates_figure([Line("a", [0], [1])], "Epoch"), tmp_path / "a.gif")


def test_labels_have_no_noise():
    assert [rate_label(rate, 1e-3) for rate in (0, 3 * 2e-4, 2.5e-4, 9.99999e-4)] == ["0", "6e-4", "2.5e-4", "1e-3"]
