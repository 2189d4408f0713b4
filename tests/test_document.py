"""Text and HTML are two renderings of one document."""

import html
import re

from IPython.lib.pretty import pretty

from ortlab._tools.views import document as d

MARKUP = "<img/src=x>&"


def words(text):
    return re.findall(r"[^\s:.]+", text)


def sample(*more):
    table = d.table([MARKUP, "size"], [[[d.dot("red"), d.code(MARKUP)], d.bar(0.5, "3 MB")], ["b", 7]], MARKUP, {1})
    headlines = d.cards([d.Headline(MARKUP, MARKUP, MARKUP)])
    return d.Document(MARKUP, MARKUP, [headlines, d.paragraph(d.bold(MARKUP)), table, d.code_block(MARKUP), *more])


def test_both_have_the_same_words_and_markup_stays_text():
    page = sample().html()
    assert "<img" not in page
    assert words(html.unescape(re.sub("<[^<>]*>", " ", page))) == words(sample().text())


def test_text_draws_no_figure_and_opens_no_fold():
    folded = d.folded(MARKUP, d.paragraph("detail"))
    assert sample(folded, lambda: 1 / 0).text() == sample().text()
    assert "detail" in folded.html and "<img" not in folded.html


def test_a_text_table_is_aligned_also_where_a_cell_has_two_lines():
    table = d.table(["name", "n"], [["first\nsecond line", 10], ["b", 7]], right={1})
    assert table.text.strip().splitlines() == ["name          n", "first        10", "second line", "b             7"]


def test_a_result_that_is_a_list_shows_its_document_in_ipython():
    class Listed(d.Displayable, list):
        def _document(self):
            return sample()

    assert pretty(Listed([1, 2])) == sample().text()


def test_an_element_with_nothing_to_say_is_left_out():
    empty = sample("", d.paragraph(d.muted("")), d.code_block(""), d.table(["name"], [], "caption"))
    assert (empty.text(), empty.html()) == (sample().text(), sample().html())
