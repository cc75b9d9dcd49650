import pytest
from reviews import few_shot_split, read_reviews

from ..support import ROOT

EXPECTED = [("Good, really", 1), ('A 5" screen; bad', 0), ("Fine", 1)]


@pytest.mark.parametrize(
    "content",
    [
        'Good, really\t1\nA 5" screen; bad\t0\nFine\t1\nFine\t1',
        '\ufeffText\tLabel\r\n"Good, really"\t1\r\n\r\n"A 5"" screen; bad"\t0\r\n\t\r\nFine \t 1\r\n',
        'My reviews\n\ntext,label\n"Good,\nreally",1\n"A 5"" screen; bad",0\nFine,1\n',
        'sep=;\nID;SENTIMENT;Review;\n1;Positive;Good, really;\n0;NEGATIVE;"A 5"" screen; bad";\n3;1,0;Fine;\n',
        '1, "Good, really"\r0.0, A 5" screen; bad\r1, Fine',
        'Good, really\t1E+00\nA 5" screen; bad\t０\nFine\t1.00',
    ],
)
def test_every_way_to_save_gives_the_same_rows(write, content):
    assert read_reviews(write(content.encode(), "data.txt")) == EXPECTED


def test_a_first_row_that_may_be_a_heading_or_a_mistake_is_reported(write):
    with pytest.warns(UserWarning, match="line 1 has no label"):
        assert read_reviews(write("words\tverdict\ngood\t1")) == [("good", 1)]


def test_unbalanced_quotes_in_a_tsv_are_text(write):
    assert read_reviews(write('"Great\t1\nbad\t0\nsize 5"\t1\n')) == [('"Great', 1), ("bad", 0), ('size 5"', 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("good\t1\nbad\t2\n", "line 2: the label '2'"),
        ("good\t1\nbad\n", "line 2: the label ''"),
        ("good,1\nbad, very,0\n", "line 2: more than 2 columns"),
        ('good,1\n"bad,0\nfine,1\n', "quote"),
        ("7,good,1\n", "line 1: expected a text and a label"),
        ("nice\t5\nawful\t1\n", "line 1: the label"),
        ("", "no row"),
        ("好\t1".encode("gbk"), "UTF-8"),
    ],
)
def test_what_is_unclear_is_refused(write, content, message):
    with pytest.raises(ValueError, match=message):
        read_reviews(write(content))


def test_the_split_is_balanced_and_disjoint():
    reviews = read_reviews(ROOT / "examples/prompt_tuning/reviews.tsv")
    train, test = few_shot_split(reviews, 16, 50, seed=0)
    assert (len(train), sum(review.label for review in train), len(test)) == (32, 16, 50)
    assert not set(train) & set(test)
    assert few_shot_split(reviews, 16, 50, seed=1)[0] != train
    with pytest.raises(ValueError, match="negative rows"):
        few_shot_split(reviews, 1000, 50, seed=0)
