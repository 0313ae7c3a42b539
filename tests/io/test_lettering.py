"""Names in scripts that the packaged font lacks."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from token_adapter.errors import InputError
from token_adapter.io import lettering


def write_font(path, letters):
    """A font in which each of these letters is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "square"))
    builder.setupGlyf({"square": pen.glyph(), ".notdef": TTGlyphPen(None).glyph()})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=1000, descent=0)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.fixture
def installed(monkeypatch):
    """The font files of the machine, which at first has Matplotlib's alone."""
    paths = lettering._installed()[:1]
    assert paths[0].endswith("DejaVuSans.ttf")
    monkeypatch.setattr(lettering, "_installed", lambda: paths)
    monkeypatch.delenv("TOKEN_ADAPTER_FONT", raising=False)
    caches = lettering.lettering, lettering._warn_once
    for cached in caches:
        cached.cache_clear()
    yield paths
    for cached in caches:
        cached.cache_clear()


def ink(text):
    return np.asarray(lettering.lettering(text, 20)).sum() / 255


def test_each_letter_comes_from_a_font_that_has_it(installed, tmp_path, caplog):
    installed += [write_font(tmp_path / f"{n}.ttf", one) for n, one in enumerate("ก猫개क")]
    assert ink("猫 개 ก क 0.93") == pytest.approx(4 * 20**2 + ink("0.93"), rel=0.05)
    assert not caplog.text


def test_one_line_says_which_font_to_name(installed, tmp_path, caplog, monkeypatch):
    assert ink("猫") != pytest.approx(20**2, rel=0.05) and ink("狗 개") and ink("แมว")
    (line,) = caplog.messages
    assert "Noto Sans" in line and "TOKEN_ADAPTER_FONT" in line
    monkeypatch.setenv("TOKEN_ADAPTER_FONT", write_font(tmp_path / "mine.ttf", "猫"))
    assert ink("猫猫") == pytest.approx(2 * 20**2, rel=0.05)
    monkeypatch.setenv("TOKEN_ADAPTER_FONT", __file__)
    with pytest.raises(InputError, match="must name a font file"):
        ink("cat")


def test_text_without_ink_is_no_error():
    assert ink("") == ink(" \n") == 0
